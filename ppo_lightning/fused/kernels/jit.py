"""The decorators that compile the kernels with Numba, and cache them on disk."""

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
    """Return the folder for compiled kernels, named after a hash of their source and the processor.

    The hash covers every file in this package, which is all the code that kernels share. Numba
    itself misses edits to the files that a kernel calls, and different machines that share a folder
    would race for the same file names.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    rest = f"{MEASURES!r}{numba_private.target()}".encode()
    name = hashlib.sha256(b"".join(sources) + rest).hexdigest()[:16]
    root = numba_private.users_cache_folder() or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(f"{root}/ppo_lightning/{name}")  # noqa: PTH111


@contextlib.contextmanager
def _heap_set_aside() -> Iterator[None]:
    """Make garbage collection quick within the context, by skipping objects that exist already."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


@contextlib.contextmanager
def _collecting() -> Iterator[None]:
    """Collect garbage at the end of the context.

    Compiling leaves cyclic garbage, which would set the run's peak memory if left to pile up.
    """
    yield
    gc.collect()


@contextlib.contextmanager
def _compiling_a_kernel() -> Iterator[None]:
    """Make compiling within the context cheaper: unroll no loops, and leave no garbage."""
    with _heap_set_aside(), numba_private.loops_left_rolled(), _collecting():
        yield


def helper(function: Callable[..., Any]) -> Any:
    """Decorate a function that only kernels call, so that Numba compiles it into its callers.

    It compiles sooner than a kernel, because it has no wrapper for Python. It is always inlined.
    Otherwise the linker picks one of several optimised copies, which round differently, and a run
    that compiles would differ from one that loads the cache.
    """
    return _inlined(function, numba_private.NO_COUNTING)


def array_helper(function: Callable[..., Any]) -> Any:
    """Decorate a function that Numba inlines into its callers, and that makes or returns an array.

    Unlike a plain `helper`, it is compiled with the reference counting that arrays need.
    """
    return _inlined(function, numba_private.COUNTING)


def _inlined(function: Callable[..., Any], counting: dict[str, Any]) -> Any:
    """Return a Numba function that is always inlined, with or without reference `counting`."""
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
    """Decorate a function that Python calls, so that Numba compiles it and caches it on disk."""
    return _dispatcher(function, {**_OPTIONS, **numba_private.NO_C_WRAPPER})


def threaded_kernel(function: Callable[..., Any]) -> Any:
    """Decorate a `kernel` that releases Python's lock, so that threads can run it side by side."""
    return _dispatcher(function, {**_OPTIONS, **numba_private.NO_C_WRAPPER, "nogil": True})


class AddressedKernel:
    """Decorates a layer's forward or backward function, which compiled code calls by address.

    The function takes `site`, the address of the layer's record of arrays in a `Program`, and `n`,
    the number of samples or set elements. The caller need not know which function it calls, so each
    one is compiled at its first use and cached by itself.
    """

    def __init__(self, function: Callable[[int, int], None]) -> None:
        self._function = getattr(function, "__func__", function)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the kernel by its name, since an address is valid in one process only."""
        return pkgutil.resolve_name, (f"{self._function.__module__}:{self._function.__qualname__}",)

    @functools.cached_property
    def address(self) -> int:
        """The address of the machine code, which is compiled or loaded on first access."""
        return numba_private.c_address(
            _dispatcher(self._function, _OPTIONS), numba.intp, numba.intp
        )


_ENTRIES: dict[tuple[Any, Any], Callable[..., Any]] = {}


def bound(function: Any, boxed: Any, *examples: Any) -> Callable[..., Any]:
    """Return a compiled function with its first argument fixed, which skips Numba's dispatch.

    That argument is `boxed`, a pointer to a tuple of arrays. The others must always have the types
    of `examples`, because they are not checked.
    """
    if (key := (function, numba.typeof(boxed))) not in _ENTRIES:
        _ENTRIES[key] = function.compile((key[1], *map(numba.typeof, examples)))
    return functools.partial(_ENTRIES[key], boxed)


def _dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return a Numba function that compiles on first use, and is cached on disk where possible."""
    dispatcher = _cached(function, options) or numba.njit(function, **options)
    return numba_private.around_compiling(dispatcher, _compiling_a_kernel)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return a Numba function that is cached in `_cache_folder()`, or None if that is not writable.

    Numba would then fall back on other folders, but their names lack the hash of the source.
    """
    try:
        with numba_private.caching_in(_cache_folder()):
            dispatcher: Any = numba.njit(function, cache=True, **options)
    except RuntimeError:
        return None
    numba_private.ignore_cache_errors(dispatcher)
    return dispatcher if Path(dispatcher.stats.cache_path).is_relative_to(_cache_folder()) else None
