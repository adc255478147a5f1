"""Every use of the parts of Numba and LLVM that their manuals do not promise to keep."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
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
# The numbers in one of those registers.
LANES = 8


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


class _Matrix:
    """An intrinsic's argument, for reading and writing it a number or a vector at a time."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self._kind = context, builder, kind
        self._fields = context.make_array(kind)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self._fields.shape)

    def pointer(self, row: Any, column: Any, to: Any) -> Any:
        place = self._kind, self._fields, (row, column)
        pointer = cgutils.get_item_pointer(self._context, self._builder, *place)
        return self._builder.bitcast(pointer, to.as_pointer())


def _lanes(indices: Sequence[int]) -> Any:
    return ir.VectorType(ir.IntType(32), len(indices))(list(indices))


@intrinsic
def fill_block(
    typing_context: Any, a: Any, b: Any, c: Any, rows: Any, offsets: Any, column: Any
) -> Any:
    """c[i, block] = offset + sum over k of a[i, k] b[k, block], for each i of `rows`.

    It is written in LLVM's vectors, since Numba's loops would keep the sums in memory.
    """
    number = ir.FloatType()
    vector = ir.VectorType(number, BLOCK_COLUMNS)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def repeated(value: Any) -> Any:
            first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, _lanes([0] * BLOCK_COLUMNS))

        left, right, result = map(partial(_Matrix, context, builder), (a, b, c), arguments)
        indices, starts = (cgutils.unpack_tuple(builder, one) for one in arguments[3:5])
        sums = [cgutils.alloca_once_value(builder, repeated(start)) for start in starts]
        with cgutils.for_range(builder, right.shape[0]) as k:
            b_k = builder.load(right.pointer(k.index, arguments[5], vector), align=4)
            for i, total in zip(indices, sums, strict=True):
                a_ik = repeated(builder.load(left.pointer(i, k.index, number)))
                builder.store(builder.fadd(builder.load(total), builder.fmul(a_ik, b_k)), total)
        for i, total in zip(indices, sums, strict=True):
            builder.store(builder.load(total), result.pointer(i, arguments[5], vector), align=4)

    return numba.void(a, b, c, rows, offsets, column), generate


@intrinsic
def transpose_square(typing_context: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """For the square of `LANES` a side that starts at source[row, column]."""
    assert source.layout == target.layout == "C"
    vector = ir.VectorType(ir.FloatType(), LANES)
    # Each of these choices of lanes is one instruction, and pairs the rows 1, 2 and 4 apart.
    rounds = {
        1: ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
        2: ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        4: ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    }
    final_order = 0, 2, 1, 3, 4, 6, 5, 7

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given, result = map(partial(_Matrix, context, builder), (source, target), arguments)
        top, left = arguments[2:]
        lines = [
            builder.load(given.pointer(builder.add(top, top.type(i)), left, vector), align=4)
            for i in range(LANES)
        ]
        for apart, choices in rounds.items():
            for i in (i for i in range(LANES) if not i & apart):
                x, y = lines[i], lines[i + apart]
                lines[i], lines[i + apart] = (
                    builder.shuffle_vector(x, y, _lanes(c)) for c in choices
                )
        for j, line in zip(final_order, lines, strict=True):
            builder.store(
                line, result.pointer(builder.add(left, left.type(j)), top, vector), align=4
            )

    return numba.void(source, target, row, column), generate
