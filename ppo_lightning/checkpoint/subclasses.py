"""Constructs a subclass of `PPOModule` from the arguments in a checkpoint or a config."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any, Protocol, TypeVar

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import UnusableReference, holds_unsaved, not_saved, to_plain


class _HasHyperparameters(Protocol):
    """Any object with `hparams`. It stands for `PPOModule` without importing Lightning."""

    @property
    def hparams(self) -> MutableMapping[str, Any]: ...


Module = TypeVar("Module", bound=_HasHyperparameters)
# How Python reports `gamma` in `super().__init__(env, gamma=0.9, **settings)`.
_GIVEN_TWICE = re.compile(r"got multiple values for (?:keyword )?argument '(\w+)'")


def own_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the constructor parameters of `cls` and its bases, except `env` and settings."""
    found: dict[str, inspect.Parameter] = {}
    for parameters in _constructors(cls):
        found = parameters | found
    return {n: p for n, p in found.items() if n not in ("env", *Settings.__dataclass_fields__)}


def _constructors(cls: type) -> Iterator[dict[str, inspect.Parameter]]:
    """Yield the named parameters of each `__init__` that a keyword can reach, outermost first."""
    for constructor in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(constructor).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        yield {parameter.name: parameter for parameter in named}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return


def accepted_arguments(
    cls: type, arguments: Mapping[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """Return the stored `arguments` that the constructor of `cls` accepts, and all those `given`.

    An argument whose value could not be saved gets its default if that matches what was stored, and
    otherwise a placeholder that raises on use.
    """
    signature, own = inspect.signature(cls).parameters, own_parameters(cls)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
    taken = {k: v for k, v in arguments.items() if takes_any or k in signature or k in given}
    for name in own.keys() & taken.keys():
        if holds_unsaved(value := taken[name]):
            default = own[name].default
            taken[name] = (
                default if to_plain(default) == value else UnusableReference(value, not_saved(name))
            )
    return taken


def construct(cls: type[Module], arguments: Mapping[str, Any], given: Mapping[str, Any]) -> Module:
    """Instantiate `cls`, a `PPOModule` or a subclass of it, from a checkpoint's arguments.

    Arguments that `cls` itself passes to its base class are left out. Only calling the constructor
    shows which those are. Any of them that the user has `given` must agree with the class's own
    value.
    """
    free = dict(arguments)
    while True:
        try:
            module = cls(**free)
            break
        except TypeError as error:
            repeated = _GIVEN_TWICE.search(str(error))
            if not (repeated and repeated[1] in free):
                _refuse_missing_argument(cls, error)
                raise
            del free[repeated[1]]
    for name in given.keys() & (arguments.keys() - free.keys()):
        if not _agrees(to_plain(given[name]), module.hparams.get(name)):
            raise PPOError(f"{cls.__name__} sets {name} itself, so it cannot be given another.")
    return module


def _refuse_missing_argument(cls: type, error: TypeError) -> None:
    """Raise a clearer error if `error` says that a constructor of `cls` lacks an argument."""
    missing = re.search(r"__init__\(\) missing .*?'(\w+)'", str(error))
    if missing and any(missing[1] in parameters for parameters in _constructors(cls)):
        raise PPOError(f"{cls.__name__} needs a value for {missing[1]!r}.") from error


def _agrees(given: Any, actual: Any) -> bool:
    """Return whether `given` equals `actual`, ignoring dict keys that only `actual` has."""
    if isinstance(given, dict) and isinstance(actual, dict):
        return all(_agrees(value, actual.get(key)) for key, value in given.items())
    if isinstance(given, list | tuple) and isinstance(actual, list | tuple):
        return len(given) == len(actual) and all(map(_agrees, given, actual))
    return bool(given == actual)
