"""Make a subclass of `PPOModule` from arguments that were stored or written down."""

import ast
import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any, Protocol, TypeVar

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import Unusable, holds_unsaved, not_saved, to_plain


class _HasHyperparameters(Protocol):
    @property
    def hparams(self) -> MutableMapping[str, Any]: ...


Module = TypeVar("Module", bound=_HasHyperparameters)


def own_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Those that the class and its bases take, besides the settings."""
    found: dict[str, inspect.Parameter] = {}
    for _, parameters in _constructors(cls):
        found = parameters | found
    return {n: p for n, p in found.items() if n not in ("env", *Settings.__dataclass_fields__)}


def _constructors(cls: type) -> Iterator[tuple[Any, dict[str, inspect.Parameter]]]:
    """Each `__init__` that a keyword can reach, from the outermost, with its named parameters."""
    for constructor in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(constructor).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        yield constructor, {parameter.name: parameter for parameter in named}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return


def _fixed_by(cls: type) -> set[str]:
    """The arguments that a constructor passes to its base by itself, so that none can be given."""
    taken, fixed = set[str](), set[str]()
    for (constructor, own), (_, of_base) in itertools.pairwise(_constructors(cls)):
        taken |= own.keys() - fixed
        fixed |= set(_passed_on(constructor, list(of_base))) - taken
    return fixed


def _passed_on(constructor: Any, positions: list[str]) -> Iterator[str]:
    """`env` and `gamma`, for `super().__init__("CartPole-v1", gamma=0.9, **settings)`.

    Only the source shows them. Where there is none, as for `python -c`, none is found.
    """
    try:
        # An indented method parses as the body of a block.
        tree = ast.parse("if 1:\n" + inspect.getsource(constructor))
    except (OSError, TypeError, SyntaxError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(owner, "__init__"), arguments, keywords):
                # `Base.__init__` takes `self` as well.
                arguments = arguments if isinstance(owner, ast.Call) else arguments[1:]
                yield from positions[: sum(not isinstance(one, ast.Starred) for one in arguments)]
                for keyword in keywords:
                    if keyword.arg:
                        yield keyword.arg
                    elif isinstance(keyword.value, ast.Name):
                        # `**CONSTANTS`, from the module.
                        yield from inspect.getclosurevars(constructor).globals.get(
                            keyword.value.id, ()
                        )


def taken_by(cls: type, arguments: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Leave out the stored `arguments` that `cls` has no use for. Those `given` all stay."""
    signature, own = inspect.signature(cls).parameters, own_parameters(cls)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
    taken = {k: v for k, v in arguments.items() if takes_any or k in signature or k in given}
    for name in own.keys() & taken.keys():
        if holds_unsaved(value := taken[name]):
            default = own[name].default
            taken[name] = (
                default if to_plain(default) == value else Unusable(value, not_saved(name))
            )
    return taken


def construct(cls: type[Module], arguments: Mapping[str, Any], given: Mapping[str, Any]) -> Module:
    """The class may pass some arguments to `PPOModule` by itself. Those `given` must then agree."""
    fixed = _fixed_by(cls)
    free = {name: value for name, value in arguments.items() if name not in fixed}
    try:
        module = cls(**free)
    except TypeError as error:
        for _, parameters in _constructors(cls):
            for name in sorted(parameters.keys() - free.keys() - fixed):
                if parameters[name].default is inspect.Parameter.empty:
                    raise PPOError(f"{cls.__name__} needs a value for {name!r}.") from error
        raise
    for name in given.keys() & fixed:
        if not _agrees(to_plain(given[name]), module.hparams.get(name)):
            raise PPOError(f"{cls.__name__} sets {name} itself, so it cannot be given another.")
    return module


def _agrees(given: Any, actual: Any) -> bool:
    if isinstance(given, dict) and isinstance(actual, dict):
        return all(_agrees(value, actual.get(key)) for key, value in given.items())
    if isinstance(given, list | tuple) and isinstance(actual, list | tuple):
        return len(given) == len(actual) and all(map(_agrees, given, actual))
    return bool(given == actual)
