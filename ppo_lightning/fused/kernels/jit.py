"""How the kernels are compiled and cached."""

import contextlib
import functools
import gc
import hashlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from ppo_lightning.algorithm.losses import MEASURES
from ppo_lightning.fused.kernels import numba_private

# All of fast-math but "nnan" and "ninf", so that a NaN is still seen.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"nsz", "arcp", "contract", "afn", "reassoc"},
    "error_model": "numpy",
}


@functools.cache
def _cache_folder() -> str:
    """Named after the source in this package, which is all that kernels share, and the processor.

    Numba misses edits to the files that a kernel calls, and unlike machines that share a folder
    would race for the same file names.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    rest = f"{MEASURES!r}{numba_private.target()}".encode()
    name = hashlib.sha256(b"".join(sources) + rest).hexdigest()[:16]
    root = numba_private.users_cache_folder() or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(f"{root}/ppo_lightning/{name}")  # noqa: PTH111


@contextlib.contextmanager
def _heap_set_aside() -> Iterator[None]:
    """Collections skip what exists already, which makes them quick."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


@contextlib.contextmanager
def _collecting() -> Iterator[None]:
    """Compiling leaves cyclic garbage, which would set the run's peak memory if left to pile up."""
    yield
    gc.collect()


@contextlib.contextmanager
def _compiling_a_kernel() -> Iterator[None]:
    with _heap_set_aside(), numba_private.loops_left_rolled(), _collecting():
        yield


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It compiles sooner without a wrapper for Python.

    It is always inlined. Otherwise the linker picks one of several optimised copies, which round
    differently, and a run that compiles would differ from one that loads the cache.
    """
    return _inlined(function, numba_private.NO_COUNTING)


def array_helper(function: Callable[..., Any]) -> Any:
    """The same for one that must count references: it makes or returns an array."""
    return _inlined(function, numba_private.COUNTING)


def _inlined(function: Callable[..., Any], counting: dict[str, Any]) -> Any:
    options: dict[str, Any] = {
        **_OPTIONS,
        **numba_private.NO_C_WRAPPER,
        **numba_private.NO_PYTHON_WRAPPER,
        **counting,
        "forceinline": True,
        "pipeline_class": numba_private.HelperCompiler,
    }
    return numba_private.around_compiling(numba.njit(function, **options), _collecting)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls."""
    return _dispatcher(function, {**_OPTIONS, **numba_private.NO_C_WRAPPER})


class AddressedKernel:
    """A function of (site, n) that kernels call by its address, so that they need not know it.

    Each is compiled at its first use, and cached by itself.
    """

    def __init__(self, function: Callable[[int, int], None]) -> None:
        self._function = getattr(function, "__func__", function)

    def __reduce__(self) -> tuple[Any, ...]:
        """By its name, since an address holds in one process only."""
        return pkgutil.resolve_name, (f"{self._function.__module__}:{self._function.__qualname__}",)

    @functools.cached_property
    def address(self) -> int:
        return numba_private.c_address(
            _dispatcher(self._function, _OPTIONS), numba.intp, numba.intp
        )


_ENTRIES: dict[tuple[Any, Any], Callable[..., Any]] = {}


def bound(function: Any, boxed: Any, *examples: Any) -> Callable[..., Any]:
    """A kernel with its box filled in. Its other arguments are always of the examples' types,
    which it does not check.
    """
    if (key := (function, numba.typeof(boxed))) not in _ENTRIES:
        _ENTRIES[key] = function.compile((key[1], *map(numba.typeof, examples)))
    return functools.partial(_ENTRIES[key], boxed)


def _dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    dispatcher = _cached(function, options) or numba.njit(function, **options)
    return numba_private.around_compiling(dispatcher, _compiling_a_kernel)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """None if our folder is not writable. Those that Numba then turns to lack its name."""
    try:
        with numba_private.caching_in(_cache_folder()):
            dispatcher: Any = numba.njit(function, cache=True, **options)
    except RuntimeError:
        return None
    numba_private.forgive_the_cache(dispatcher)
    return dispatcher if Path(dispatcher.stats.cache_path).is_relative_to(_cache_folder()) else None
