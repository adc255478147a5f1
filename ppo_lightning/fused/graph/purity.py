"""Decides, from their bytecode, whether a trace can replace the user's `forward` methods.

Tracing runs Python once. A side effect would then never happen again, and a branch on a value that
changes would be frozen. So the code may hold only the instructions, calls and kinds of value listed
here, and a `TraceGuard` watches each value that it reads. Networks with anything else are left to
the `torch` engine.
"""

import builtins
import dis
import enum
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.fused.graph.operation import UntraceableError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.torch_private import global_module_hooks, saved_buffers

# Prefixes of the bytecode instructions that touch only local variables and values already read.
_LOCAL_INSTRUCTIONS = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE"),
    *("BINARY_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL", "FORMAT_", "CONVERT_"),
    *("BUILD_", "LIST_", "SET_ADD", "SET_UPDATE", "DICT_", "MAP_ADD", "UNPACK_"),
    *("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "MAKE_", "SET_FUNCTION_ATTRIBUTE"),
    *("JUMP", "POP_", "NOT_TAKEN", "FOR_ITER", "GET_ITER", "GET_YIELD_", "END_FOR", "END_SEND"),
    *("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "RETURN_", "YIELD_VALUE", "SEND", "RESUME"),
    *("RAISE_VARARGS", "RERAISE", "CLEANUP_THROW", "LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"),
    *("COPY", "SWAP", "NOP"),
)
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_PURE_BUILTINS = {
    "enumerate",
    "len",
    "list",
    "range",
    "reversed",
    "sorted",
    "sum",
    "super",
    "tuple",
    "zip",
}
_PURE_METHODS = {"append", "children", "items", "keys", "values", "training"}
# These types exactly, since a subclass may compute anything in its operators.
_CONSTANTS = types.NoneType, bool, int, float, str, np.float64
# Python calls a special method without naming it, but never one of these in a forward pass.
_IDLE_METHODS = {
    *("__init__", "__new__", "__init_subclass__", "__post_init__", "__annotate_func__", "__del__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__"),
    *("__setattr__", "__delattr__", "__dir__", "__repr__", "__str__", "__eq__", "__hash__"),
    *("__replace__", "__class_getitem__"),
}
_ABSENT = object()


def _is_librarys(thing: Any) -> bool:
    """Return whether PyTorch's `nn` or this package defines a class or a function."""
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    home = getattr(thing, "__globals__", {}).get("__name__", getattr(thing, "__module__", ""))
    return f"{home}.".startswith(("torch.nn.", "ppo_lightning."))


def _own_classes(module: nn.Module) -> list[type]:
    """Return the user's classes among those that a module derives from."""
    return [kind for kind in type(module).__mro__[:-1] if not _is_librarys(kind)]


class TraceGuard:
    """Checks that a policy's networks are safe to trace, and detects when a trace is out of date.

    The guard `holds` while the networks, and all that their code reads, are as when it was made.
    """

    def __init__(self, policy: Policy, with_critic: bool = True) -> None:
        networks = [policy.actor, policy.critic][: 1 + with_critic]
        self._all = [policy, policy.head, *(part for one in networks for part in one.modules())]
        # Parameters, children and hooks are in dicts among a module's attributes.
        inner = [one for part in self._all for one in vars(part).values() if isinstance(one, dict)]
        inner += global_module_hooks()
        # `holds` runs at every prediction, so each dict is watched in the quickest way that is
        # safe. Only the plain attributes of a library's module are compared by `==`.
        self._empty = [one for one in inner if not one]
        self._compared: list[dict[str, Any]] = []
        self._views: list[Iterable[Any]] = [one.values() for one in inner if one]
        for part in self._all:
            values = vars(part).values()
            if _own_classes(part) or any(isinstance(x, Tensor | np.ndarray) for x in values):
                self._views.append(values)
            else:
                self._compared.append(vars(part))
        self._parameters = [parameter for one in networks for parameter in one.parameters()]
        self._readers: list[tuple[Callable[[], Any], Any]] = []
        # Whether the code reads a setting, such as a flag, which any other code could change.
        self.reads_settings = False
        self._copies = [one.copy() for one in self._compared]
        self._same, self._equal = self._read()

    def _read(self) -> tuple[list[Any], list[Any]]:
        """Return a snapshot of the networks: objects to compare by identity, and values by `==`."""
        return [*map(type, self._all), *itertools.chain(*self._views)], [
            (p.data_ptr(), p.stride(), p.nbytes, p.requires_grad) for p in self._parameters
        ]

    def holds(self) -> bool:
        """Return whether the networks, and every value that their code reads, are unchanged."""
        same, equal = self._read()
        try:
            if any(self._empty) or self._compared != self._copies or equal != self._equal:
                return False
        except (RuntimeError, ValueError):
            # An array has replaced a plain value, and cannot say whether it equals it.
            return False
        for read, was in self._readers:
            if read() is not was:
                return False
        return len(same) == len(self._same) and all(map(operator.is_, same, self._same))

    def require_pure(self, networks: Collection[nn.Module], calls: Collection[Any]) -> None:
        """Refuse network code that a torch.fx trace might not reproduce, as with side effects.

        The values that accepted code reads are recorded, to detect a later change. `calls` are the
        functions and the method names that a trace can hold.
        """
        self._modules = [module for network in networks for module in network.modules()]
        self._known = {id(one) for one in (*calls, *self._modules, *map(type, self._modules))}
        self._names = {getattr(call, "__name__", call) for call in calls} | _PURE_METHODS
        self._seen, self._buffers = set[Any](), list[str]()
        for module in self._modules:
            kind = type(module)
            if not all(_is_librarys(getattr(kind, name)) for name in ("__call__", "__getattr__")):
                raise UntraceableError(f"{kind.__name__} changes how a module is called")
            self._admit_overrides(module)
            if isinstance(module, nn.ParameterDict | nn.ParameterList):
                # They can hold any object, which the code then reads without naming it.
                for item in module.values() if isinstance(module, nn.ParameterDict) else module:
                    if not isinstance(item, nn.Parameter):
                        self._admit(item, "an item", kind.__name__)

    def require_no_state(self) -> None:
        """Refuse networks that have changed while they were traced, or that might in training."""
        if not self.holds():
            raise UntraceableError("the networks change their own layers, which is a side effect")
        if self._buffers:
            raise UntraceableError(f"the networks use the buffer {self._buffers[0]}")

    def _admit_overrides(self, module: nn.Module) -> None:
        """Check that the user's methods which run when `module` is called are safe to trace.

        These are the ones that Python or a library would call, such as `forward`.
        """
        kind, own = type(module), _own_classes(module)
        names = ["__call__", "forward"]
        names += [
            name
            for one in own
            for name, value in vars(one).items()
            if name.startswith("__") and callable(value) and name not in _IDLE_METHODS
        ]
        for name in names:
            if name in vars(module) and callable(vars(module)[name]):
                self._admit(vars(module)[name], name, kind.__name__)
            for one in kind.__mro__[:-1]:
                value: Any = vars(one).get(name)
                is_function = isinstance(value, types.FunctionType)
                if is_function and _is_librarys(value):
                    names += [new for new in _read_from_self(value.__code__) if new not in names]
                is_users = not _is_librarys(value) if is_function else one in own
                if name == "forward" or (is_users and value is not None):
                    self._watch_class(one, name, kind.__name__)

    def _admit(self, value: Any, name: str, owner: str) -> None:
        """Refuse to trace the networks if their code reads a value that could change unnoticed.

        Constants, known layers and functions that pass the same check are safe. For the error
        message, `owner` names the code, and `name` is what it calls the value.
        """
        kind = type(value)
        if kind in _CONSTANTS or isinstance(value, enum.IntEnum | enum.StrEnum):
            self.reads_settings = True
        elif kind in (tuple, torch.Size):
            for item in value:
                self._admit(item, name, owner)
        elif id(value) in self._known or value is _ABSENT:
            return
        elif kind is property:
            self._admit(value.fget, name, owner)
        elif kind in (staticmethod, classmethod) or (
            kind is types.MethodType and id(value.__self__) in self._known
        ):
            self._admit(value.__func__, name, owner)
        elif kind is not types.FunctionType:
            raise UntraceableError(f"{owner} reads {name}, which may change")
        elif not (_is_librarys(value) and name.endswith("forward")) and value not in self._seen:
            self._seen.add(value)
            self._admit_function(value)

    def _admit_function(self, function: types.FunctionType) -> None:
        """Check from its bytecode and defaults that a function is safe to trace.

        The outside values that it reads are recorded, since a change makes the trace out of date.
        """
        code, owner = function.__code__, function.__qualname__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._readers.append((partial(getattr, function, "__code__"), code))
        for field in "__defaults__", "__kwdefaults__":
            self._readers.append((partial(getattr, function, field), getattr(function, field)))
        for default in function.__defaults__ or ():
            self._admit(default, "a default argument", owner)
        for names in function.__kwdefaults__ or {}, vars(function):
            for name in names:
                self._watch(partial(names.get, name), name, owner)
        # The module of PyTorch that the last instruction loaded, such as `torch.nn`.
        namespace = None
        for instruction in _instructions(code):
            kind, name = instruction.opname, instruction.argval
            read: Callable[[], Any] | None = None
            if namespace is not None:
                if kind not in _ATTRIBUTES:
                    raise UntraceableError(f"{owner} passes {namespace.__name__} around")
                read = partial(getattr, namespace, name, None)
                if not (name in self._names or id(read()) in self._known or _is_of_torch(read())):
                    raise UntraceableError(f"{owner} uses {name}, which the kernels do not know")
            elif kind in _ATTRIBUTES:
                self._admit_attribute(name, owner)
            elif kind == "LOAD_GLOBAL":
                read = partial(function.__globals__.get, name, _ABSENT)
                if read() is _ABSENT and hasattr(builtins, name) and name not in _PURE_BUILTINS:
                    raise UntraceableError(f"{owner} calls {name}")
            elif kind == "LOAD_DEREF":
                if name in cells and name != "__class__":
                    read = partial(_contents, cells[name])
            elif kind == "STORE_DEREF" and name not in cells:
                continue
            elif not kind.startswith(_LOCAL_INSTRUCTIONS):
                raise UntraceableError(f"{owner} {_describe(instruction)}")
            namespace = read() if read and _is_of_torch(read()) else None
            if read:
                self._readers.append((read, read()))
                if namespace is None:
                    self._admit(read(), name, owner)

    def _admit_attribute(self, name: str, owner: str) -> None:
        """Check that an attribute which the networks' code reads is safe to freeze into a trace.

        It checks `name` on every module, since bytecode does not show whose it is.
        """
        is_known = name in self._names
        for module in self._modules if name != "training" else ():
            if name in vars(module):
                self._admit(vars(module)[name], name, owner)
            own = _own_classes(module)
            # Also where it is absent, since a class may get it later.
            for kind in own:
                self._watch_class(kind, name, owner)
            if name == "forward" or any(name in vars(kind) for kind in own):
                is_known = True
                for kind in type(module).__mro__:
                    self._watch_class(kind, name, owner)
            elif not hasattr(type(module), name) and hasattr(module, name):
                is_known = True
                if any(getattr(module, name) is buffer for buffer in saved_buffers(module)):
                    self._buffers.append(name)
        if not is_known:
            raise UntraceableError(f"{owner} uses {name}, which the kernels do not know")

    def _watch_class(self, kind: type, name: str, owner: str) -> None:
        """Check once that a class attribute is safe to trace, and record it to detect a change."""
        if (kind, name) not in self._seen:
            self._seen.add((kind, name))
            self._watch(partial(vars(kind).get, name, _ABSENT), name, owner)

    def _watch(self, read: Callable[[], Any], name: str, owner: str) -> None:
        """Check that the value `read` returns is safe to trace, and record it to detect a change.

        If it is ever replaced, the trace counts as out of date.
        """
        self._readers.append((read, value := read()))
        self._admit(value, name, owner)


def _is_of_torch(value: Any) -> bool:
    """Return whether a value is the Python module `torch` or one of its submodules."""
    return isinstance(value, types.ModuleType) and value.__name__.split(".")[0] == "torch"


def _contents(cell: types.CellType) -> Any:
    """Return the value of a closure's variable, or `_ABSENT` if it is unset."""
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _describe(instruction: dis.Instruction) -> str:
    """Return what a refused bytecode instruction does, in terms of the user's source code."""
    if instruction.opname.startswith(("STORE_", "DELETE_")):
        return f"sets {instruction.argval}, which is a side effect"
    if instruction.opname in ("PUSH_EXC_INFO", "BEFORE_WITH", "LOAD_SPECIAL"):
        return "has a `try` or a `with`"
    return f"holds Python that is not known to be safe to trace ({instruction.opname})"


@cache
def _read_from_self(code: types.CodeType) -> list[str]:
    """Return the names of the attributes of `self` that a method reads."""
    pairs = itertools.pairwise(_instructions(code))
    # From Python 3.13, one instruction may load two variables.
    return [
        second.argval
        for first, second in pairs
        if second.opname in _ATTRIBUTES and first.argrepr.rpartition(" ")[2] == "self"
    ]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, with those of the comprehensions and functions within it."""
    yield from (one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
