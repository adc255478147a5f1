"""Every use of the parts of Numba and LLVM that their manuals do not promise to keep."""

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

# A function needs no wrapper that C can call, and only a kernel needs one that Python can.
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
# Counting the references to each array that is passed around takes longer than acting does.
COUNTING, NO_COUNTING = {"_nrt": True}, {"_nrt": False}
# The sums of `fill_block` take half of AVX2's registers.
BLOCK_ROWS, BLOCK_COLUMNS = 4, 16


def require_known_names() -> None:
    """Those that only compiling would miss. It raises AttributeError."""
    attrgetter("get_item_pointer", "unpack_tuple", "alloca_once_value", "for_range")(cgutils)
    attrgetter("config.CACHE_DIR", "core.dispatcher.Dispatcher.compile")(numba)
    attrgetter("set_option")(binding)


def users_cache_folder() -> str:
    config: Any = numba.config
    return config.CACHE_DIR


@contextlib.contextmanager
def caching_in(folder: str) -> Iterator[None]:
    """For the functions that are decorated meanwhile."""
    config: Any = numba.config
    users_folder, config.CACHE_DIR = config.CACHE_DIR, folder
    try:
        yield
    finally:
        config.CACHE_DIR = users_folder


def around_compiling(dispatcher: Any, context: Callable[[], Any]) -> Any:
    """Have each new signature of a jitted function compiled, or loaded, within `context`."""
    compile_signature = dispatcher.compile

    def compile_within(signature: Any) -> Any:
        with contextlib.nullcontext() if signature in dispatcher.overloads else context():
            return compile_signature(signature)

    dispatcher.compile = compile_within
    return dispatcher


@contextlib.contextmanager
def loops_left_rolled() -> Iterator[None]:
    """These loops are short, so unrolling them only slows the compiler. The option is LLVM-wide."""
    binding.set_option("ppo_lightning", "-unroll-max-count=1")
    try:
        yield
    finally:
        binding.set_option("ppo_lightning", f"-unroll-max-count={2**32 - 1}")


@intrinsic
def address_of(typing_context: Any, array: Any) -> Any:
    """A pointer to an array's first element, which keeps nothing alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, *arguments).data

    return numba.types.CPointer(array.dtype)(array), generate


@intrinsic
def fill_block(typing_context: Any, a: Any, b: Any, c: Any, rows: Any, column: Any) -> Any:
    """c[i, block] = sum over k of a[i, k] b[k, block], for each i of `rows`.

    It is written in LLVM's vectors, since Numba's loops would keep the sums in memory.
    """
    vector = ir.VectorType(ir.FloatType(), BLOCK_COLUMNS)
    first_lane = ir.VectorType(ir.IntType(32), BLOCK_COLUMNS)(None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, right, result, row_tuple, start = arguments

        def pointer(kind: Any, array: Any, *index: Any) -> Any:
            fields = context.make_array(kind)(context, builder, array)
            return cgutils.get_item_pointer(context, builder, kind, fields, index)

        def block(kind: Any, array: Any, i: Any) -> Any:
            return builder.bitcast(pointer(kind, array, i, start), vector.as_pointer())

        indices = cgutils.unpack_tuple(builder, row_tuple)
        sums = [(i, cgutils.alloca_once_value(builder, vector(None))) for i in indices]
        depth = builder.extract_value(context.make_array(b)(context, builder, right).shape, 0)
        with cgutils.for_range(builder, depth) as k:
            b_k = builder.load(block(b, right, k.index), align=4)
            for i, total in sums:
                a_ik = builder.load(pointer(a, left, i, k.index))
                a_ik = builder.insert_element(vector(None), a_ik, ir.IntType(32)(0))
                a_ik = builder.shuffle_vector(a_ik, a_ik, first_lane)
                builder.store(builder.fadd(builder.load(total), builder.fmul(a_ik, b_k)), total)
        for i, total in sums:
            builder.store(builder.load(total), block(c, result, i), align=4)

    return numba.void(a, b, c, rows, column), generate
