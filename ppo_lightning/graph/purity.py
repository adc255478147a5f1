"""Whether a trace can stand for the user's `forward` methods, judged from their code.

Tracing runs Python once. A side effect would then never happen again, and a branch on what changes
would be frozen. So the code may only call known operations, and read what a `Guard` can watch.
"""

import builtins
import dis
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from torch import nn

from ppo_lightning.graph.operation import UntraceableError
from ppo_lightning.policy.policy import Policy

_SIDE_EFFECTS = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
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
_PURE_METHODS = {"append", "children", "items", "keys", "values", "nn", "functional", "training"}


def _is_librarys(thing: Any) -> bool:
    return f"{getattr(thing, '__module__', '')}.".startswith(("torch.nn.", "ppo_lightning."))


class Guard:
    """It holds while the networks, and all that their code reads, are as when it was made."""

    def __init__(self, policy: Policy) -> None:
        self._all = [*policy.actor.modules(), *policy.critic.modules()]
        # Parameters, children and hooks are in dicts among a module's attributes.
        own = [vars(module) for module in self._all]
        self._dicts = own + [one for d in own for one in d.values() if isinstance(one, dict)]
        self._policy, self._parameters = policy, list(policy.parameters())
        self._readers: list[tuple[Callable[[], Any], Any]] = []
        # Whether the code reads a setting, such as a flag, which any other code could change.
        self.reads_settings = False
        self._state = self._read()

    def _read(self) -> tuple[list[Any], list[Any]]:
        """What must stay the same objects, and what must stay equal."""
        same = [self._policy.actor, self._policy.critic, *map(type, self._all)]
        same += itertools.chain.from_iterable(one.values() for one in self._dicts)
        return same, [
            (p.data_ptr(), p.stride(), p.shape, p.dtype, p.requires_grad) for p in self._parameters
        ]

    def holds(self) -> bool:
        (same, equal), (then, equal_then) = self._read(), self._state
        is_same = len(same) == len(then) and all(map(operator.is_, same, then))
        return is_same and equal == equal_then and all(read() is was for read, was in self._readers)

    def require_pure(self, networks: Collection[nn.Module], calls: Collection[Any]) -> None:
        """`calls` are the functions and the methods' names that a trace can hold."""
        self._modules = [module for network in networks for module in network.modules()]
        self._calls, self._seen = calls, set[Any]()
        self._names = {getattr(call, "__name__", call) for call in calls} | _PURE_METHODS
        for kind in dict.fromkeys(map(type, self._modules)):
            if not all(_is_librarys(getattr(kind, name)) for name in ("__call__", "__getattr__")):
                raise UntraceableError(f"{kind.__name__} changes how a module is called")
            self._watch(partial(getattr, kind, "forward"), "forward", kind.__name__)

    def _admit(self, value: Any, name: str, owner: str) -> None:
        """`value` is what the code of `owner` finds under `name`."""
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if value is None or isinstance(value, bool | int | float | str):
            self.reads_settings = True
        elif isinstance(value, tuple):
            for item in value:
                self._admit(item, name, owner)
        elif (
            isinstance(value, types.ModuleType) and value.__name__.split(".")[0] == "torch"
        ) or any(value is one for one in (*self._calls, *self._modules, *map(type, self._modules))):
            return
        elif not isinstance(value, types.FunctionType):
            raise UntraceableError(f"{owner} reads {name}, which may change")
        elif not (_is_librarys(value) and name.endswith("forward")) and value not in self._seen:
            self._seen.add(value)
            self._admit_function(value)

    def _admit_function(self, function: types.FunctionType) -> None:
        code, owner = function.__code__, function.__qualname__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._watch(partial(getattr, cell, "cell_contents"), name, owner)
        for default in function.__defaults__ or ():
            self._admit(default, "a default argument", owner)
        for instruction in _instructions(code):
            kind, name = instruction.opname, instruction.argval
            if kind in _SIDE_EFFECTS or (kind == "STORE_DEREF" and name in code.co_freevars):
                raise UntraceableError(f"{owner} sets {name}, which is a side effect")
            if kind == "PUSH_EXC_INFO":
                raise UntraceableError(f"{owner} has a `try` or a `with`")
            if kind == "LOAD_GLOBAL" and name in function.__globals__:
                self._watch(partial(function.__globals__.get, name), name, owner)
            elif kind == "LOAD_GLOBAL" and hasattr(builtins, name) and name not in _PURE_BUILTINS:
                raise UntraceableError(f"{owner} calls {name}")
            elif kind in _ATTRIBUTES:
                self._admit_attribute(name, owner)

    def _admit_attribute(self, name: str, owner: str) -> None:
        """Whose it is cannot be told from the code, so it is taken to be that of every module."""
        is_known = name in self._names
        for module in self._modules if name != "training" else ():
            if name in vars(module):
                self._admit(vars(module)[name], name, owner)
            kinds = [kind for kind in type(module).__mro__ if name in vars(kind)]
            for kind in kinds if not all(map(_is_librarys, kinds)) or name == "forward" else ():
                self._watch(partial(vars(kind).get, name), name, owner)
                is_known = True
            is_known |= not kinds and hasattr(module, name)
        if not is_known:
            raise UntraceableError(f"{owner} uses {name}, which the kernels do not know")

    def _watch(self, read: Callable[[], Any], name: str, owner: str) -> None:
        self._readers.append((read, value := read()))
        self._admit(value, name, owner)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of the comprehensions and the functions within it too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
