"""How the kernels are compiled and cached."""

import contextlib
import gc
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

# All of fast-math but "nnan" and "ninf", so that a NaN is still seen.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"nsz", "arcp", "contract", "afn", "reassoc"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def _cache_folder() -> str:
    """Named after all the kernels' source: Numba misses edits to the files that a kernel calls."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or "~/.cache"  # type: ignore[attr-defined]
    return os.path.expanduser(f"{root}/ppo_lightning/{hashlib.sha256(sources).hexdigest()[:16]}")  # noqa: PTH111


_CACHE_FOLDER = _cache_folder()


@contextlib.contextmanager
def _heap_set_aside() -> Iterator[None]:
    """Collections skip what exists already, which makes them quick."""
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield


@contextlib.contextmanager
def _loops_left_rolled() -> Iterator[None]:
    """These loops are short, so unrolling them only slows the compiler. The option is LLVM-wide."""
    binding.set_option("ppo_lightning", "-unroll-max-count=1")
    try:
        yield
    finally:
        binding.set_option("ppo_lightning", f"-unroll-max-count={2**32 - 1}")


def _collecting(dispatcher: Any) -> Any:
    """Compiling leaves cyclic garbage, which would set the run's peak memory if left to pile up."""
    compile_signature = dispatcher.compile

    def compile_and_collect(signature: Any) -> Any:
        known = len(dispatcher.overloads)
        compiled = compile_signature(signature)
        if len(dispatcher.overloads) > known:
            gc.collect()
        return compiled

    dispatcher.compile = compile_and_collect
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It compiles sooner without a wrapper for Python.

    It is always inlined. Otherwise the linker picks one of several optimised copies, which round
    differently, and a run that compiles would differ from one that loads the cache.
    """
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
    return _collecting(numba.njit(function, **options))


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls."""
    config: Any = numba.config
    dispatcher: Any
    users_folder, config.CACHE_DIR = config.CACHE_DIR, _CACHE_FOLDER
    try:
        dispatcher = numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:
        # No folder is writable, so each process compiles for itself.
        dispatcher = numba.njit(function, **_OPTIONS)
    finally:
        config.CACHE_DIR = users_folder
    dispatcher.compile = _heap_set_aside()(_loops_left_rolled()(_collecting(dispatcher).compile))
    return dispatcher
