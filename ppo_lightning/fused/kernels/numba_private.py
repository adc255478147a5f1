"""Holds every use of the parts of Numba and LLVM that their manuals do not promise to keep."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import caching, cgutils, codegen, compiler
from numba.extending import intrinsic

# A function needs no wrapper that C can call, and only a kernel needs one that Python can.
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
# Counting the references to each array that is passed around takes longer than acting does.
COUNTING, NO_COUNTING = {"_nrt": True}, {"_nrt": False}
# How many float32 numbers one AVX2 register holds.
LANES = 8


def require_known_names() -> None:
    """Raise AttributeError if Numba lacks a private name that only compiling would find missing."""
    attrgetter("get_item_pointer", "unpack_tuple", "alloca_once_value")(cgutils)
    attrgetter("for_range", "is_true", "voidptr_t")(cgutils)
    attrgetter("config.CACHE_DIR", "core.dispatcher.Dispatcher.compile")(numba)
    library = codegen.JITCodeLibrary
    attrgetter("_optimize_final_module", "_get_module_for_linking", "_ensure_finalized")(library)
    attrgetter("set_option")(binding)
    attrgetter("Cache.load_overload", "Cache.save_overload")(caching)


def compiling_is_off() -> bool:
    """Return whether Numba's compiler is turned off, as by NUMBA_DISABLE_JIT."""
    config: Any = numba.config
    return bool(config.DISABLE_JIT)


def target() -> str:
    """Return what the machine code depends on besides its source: Numba's version and the CPU."""
    config: Any = numba.config
    host = binding.get_host_cpu_name(), codegen.get_host_cpu_features()
    return repr((numba.__version__, *host, config.CPU_NAME, config.CPU_FEATURES))


def users_cache_folder() -> str:
    """Return the cache folder that the user has set for Numba, or an empty string."""
    config: Any = numba.config
    return config.CACHE_DIR


@contextlib.contextmanager
def caching_in(folder: str) -> Iterator[None]:
    """Make the functions that are decorated within the context keep their cache in `folder`."""
    config: Any = numba.config
    users_folder, config.CACHE_DIR = config.CACHE_DIR, folder
    try:
        yield
    finally:
        config.CACHE_DIR = users_folder


def ignore_cache_errors(dispatcher: Any) -> None:
    """Make a Numba function ignore cache files that cannot be read or written, as on a full disk.

    Such a failure then costs only a compilation.
    """
    cache = attrgetter("_cache")(dispatcher)
    cache.load_overload = partial(_or_none, cache.load_overload)
    cache.save_overload = partial(_or_none, cache.save_overload)


def _or_none(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that reads or writes the cache, and return None if the file is unusable."""
    try:
        return function(*arguments)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def around_compiling(dispatcher: Any, context: Callable[[], Any]) -> Any:
    """Return the Numba function, changed to compile or load each signature within `context`."""
    compile_signature = dispatcher.compile

    def compile_within(signature: Any) -> Any:
        with contextlib.nullcontext() if signature in dispatcher.overloads else context():
            return compile_signature(signature)

    dispatcher.compile = compile_within
    return dispatcher


def c_address(dispatcher: Any, *types: Any) -> int:
    """Compile a Numba function for arguments of `types`, and return its address for C calls."""
    dispatcher.compile(types)
    compiled = dispatcher.overloads[types]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


class _CodeToInline(codegen.JITCodeLibrary):
    """A Numba code library for a helper, which is left as LLVM code for its callers to inline.

    It is neither optimised nor turned into machine code, except as part of a kernel.
    """

    def _optimize_final_module(self) -> None:
        """Skip optimising, keep a copy for callers to link, and emit no machine code."""
        self._for_callers = self._final_module.clone()
        for function in self._for_callers.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = binding.Linkage.linkonce_odr
        for function in self.get_defined_functions():
            function.linkage = binding.Linkage.available_externally

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        return self._for_callers


class HelperCompiler(compiler.Compiler):
    """A Numba compiler for helpers, which leaves optimising to the kernel that inlines them.

    Numba's own would optimise a helper again within each function on the way up to its kernel.
    """

    def __init__(self, typing_context: Any, context: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing_context, context, _CodeToInline(context.codegen(), "helper"), *rest)


@contextlib.contextmanager
def loops_left_rolled() -> Iterator[None]:
    """Turn off LLVM's loop unrolling within the context. The option applies to all of LLVM.

    The kernels' loops are short, so unrolling them only slows the compiler.
    """
    binding.set_option("ppo_lightning", "-unroll-max-count=1")
    try:
        yield
    finally:
        binding.set_option("ppo_lightning", f"-unroll-max-count={2**32 - 1}")


@intrinsic
def address_of(typing_context: Any, array: Any) -> Any:
    """Return a pointer to an array's first element. The pointer does not keep the array alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, *arguments).data

    return numba.types.CPointer(array.dtype)(array), generate


@intrinsic
def pointer_at(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Return an integer address as a pointer to numbers of the NumPy type `dtype`."""
    pointer = numba.types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(numba.intp, dtype), generate


@intrinsic
def call_routine(typing_context: Any, address: Any, site: Any, n: Any) -> Any:
    """Call a layer's compiled function by its `address`, a result of `c_address`.

    It gets `site`, the address of the layer's record of arrays, and the batch size `n`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function, *given = arguments
        kind = ir.FunctionType(cgutils.voidptr_t, [one.type for one in given])
        builder.call(builder.inttoptr(function, kind.as_pointer()), given)

    return numba.void(numba.intp, numba.intp, numba.intp), generate


@intrinsic
def load_shared(typing_context: Any, array: Any) -> Any:
    """Return an int64 array's first number, and see all that its `store_shared` thread wrote."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.make_array(array)(context, builder, *arguments).data
        return builder.load_atomic(pointer, "acquire", 8)

    return numba.int64(array), generate


@intrinsic
def store_shared(typing_context: Any, array: Any, value: Any) -> Any:
    """Set an int64 array's first number, for another thread to read with `load_shared`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = context.make_array(array)(context, builder, arguments[0]).data
        builder.store_atomic(arguments[1], pointer, "release", 8)

    return numba.void(array, numba.int64), generate


class _Array:
    """Generates the LLVM code that addresses an array argument of a Numba intrinsic."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self._kind = context, builder, kind
        self._fields = context.make_array(kind)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self._fields.shape)

    def pointer(self, *indices: Any, to: Any) -> Any:
        """Return a pointer to the element at `indices`, as the number or vector type `to`."""
        place = self._kind, self._fields, indices
        pointer = cgutils.get_item_pointer(self._context, self._builder, *place)
        return self._builder.bitcast(pointer, to.as_pointer())


class _Scattered:
    """Generates the LLVM code that addresses a `ScatteredMatrix` argument of a Numba intrinsic."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        fields = cgutils.unpack_tuple(builder, value)
        self._numbers, *self._places = map(partial(_Array, context, builder), kind, fields)
        self._builder, self.shape = builder, [places.shape[0] for places in self._places]

    def pointer(self, *indices: Any, to: Any) -> Any:
        """Return a pointer to the element at `indices`, as the number or vector type `to`."""
        builder = self._builder
        down, across = (
            builder.load(places.pointer(index, to=index.type))
            for places, index in zip(self._places, indices, strict=True)
        )
        start = self._numbers.pointer(down, to=ir.FloatType())
        return builder.bitcast(builder.gep(start, [across]), to.as_pointer())


def _matrix(context: Any, builder: Any, kind: Any, value: Any) -> _Array | _Scattered:
    """Wrap a Numba intrinsic's matrix argument in an object that generates code to address it.

    That is an `_Array` for a plain array, and a `_Scattered` for a matrix given by offsets.
    """
    is_array = isinstance(kind, numba.types.Array)
    return (_Array if is_array else _Scattered)(context, builder, kind, value)


@intrinsic
def shape_of(typing_context: Any, matrix: Any) -> Any:
    """Return the shape of a 2D array or of a `ScatteredMatrix`."""
    pair = numba.types.UniTuple(numba.intp, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = _matrix(context, builder, matrix, *arguments).shape
        return context.make_tuple(builder, pair, shape)

    return pair(matrix), generate


def _lanes(indices: Sequence[int]) -> Any:
    """Return `indices` as the constant LLVM vector that tells a shuffle which lanes to pick."""
    return ir.VectorType(ir.IntType(32), len(indices))(list(indices))


def block_product(height: int, width: int, adds: bool) -> Any:
    """Return an intrinsic that computes one `height` by `width` block of a matrix product.

    The intrinsic takes (a, b, offsets, c, row, column), and fills the block of c that starts at
    that row and column. It computes c = a b, plus the old c if it `adds`, and otherwise plus any
    offset for each row. The rows of b and c must be contiguous. It is written with LLVM's vectors,
    since Numba's loops would keep the sums in memory instead of in registers.
    """
    number = ir.FloatType()
    vector = ir.VectorType(number, width)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def repeated(pointer: Any) -> Any:
            first = builder.insert_element(vector(None), builder.load(pointer), ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, _lanes([0] * width))

        a, b, c = (_matrix(context, builder, signature.args[i], arguments[i]) for i in (0, 1, 3))
        row, column = arguments[4:]
        last = builder.sub(c.shape[0], row.type(1))
        wanted = [builder.add(row, row.type(i)) for i in range(height)]
        exist = [builder.icmp_signed("<=", i, last) for i in wanted]
        rows = [builder.select(exists, i, last) for exists, i in zip(exist, wanted, strict=True)]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        if not adds:
            offsets = _Array(context, builder, signature.args[2], arguments[2])
            with builder.if_then(cgutils.is_true(builder, offsets.shape[0])):
                for i, total in zip(rows, sums, strict=True):
                    builder.store(repeated(offsets.pointer(i, to=number)), total)
        with cgutils.for_range(builder, b.shape[0]) as k:
            b_k = builder.load(b.pointer(k.index, column, to=vector), align=4)
            for i, total in zip(rows, sums, strict=True):
                term = builder.fmul(repeated(a.pointer(i, k.index, to=number)), b_k)
                builder.store(builder.fadd(builder.load(total), term), total)
        for i, exists, total in zip(rows, exist, sums, strict=True):
            with builder.if_then(exists, likely=True) if adds else contextlib.nullcontext():
                target, result = c.pointer(i, column, to=vector), builder.load(total)
                if adds:
                    result = builder.fadd(builder.load(target, align=4), result)
                builder.store(result, target, align=4)

    @intrinsic
    def make(typing: Any, a: Any, b: Any, offsets: Any, c: Any, row: Any, column: Any) -> Any:
        assert all(getattr(kind, "layout", "C") == "C" for kind in (b, c))
        return numba.void(a, b, offsets, c, numba.intp, numba.intp), generate

    return make


@intrinsic
def transpose_square(typing_context: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Transpose one square tile, from source[row, column] on, into `target`.

    Its side is `LANES`, the number of floats in a SIMD vector.
    """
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
        given, result = map(partial(_Array, context, builder), (source, target), arguments)
        top, left = arguments[2:]
        lines = [
            builder.load(given.pointer(builder.add(top, top.type(i)), left, to=vector), align=4)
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
                line, result.pointer(builder.add(left, left.type(j)), top, to=vector), align=4
            )

    return numba.void(source, target, row, column), generate
