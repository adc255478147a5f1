"""Make a subclass of `PPOModule` from arguments that were stored or written down."""

import inspect
import re
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, Protocol, TypeVar

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import Unusable, holds_unsaved, not_saved, to_plain

_CLASH = re.compile(r"got multiple values for (?:keyword )?argument '(\w+)'")
_MISSING = re.compile(r"__init__\(\) missing \d+ required [\w-]+ arguments?: (.*)")


class _HasHyperparameters(Protocol):
    @property
    def hparams(self) -> MutableMapping[str, Any]: ...


Module = TypeVar("Module", bound=_HasHyperparameters)


def own_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Those that the class and its bases take, besides the settings."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        found = {parameter.name: parameter for parameter in named} | found
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return {n: p for n, p in found.items() if n not in ("env", *Settings.__dataclass_fields__)}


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
    arguments, fixed = dict(arguments), []
    while True:
        try:
            module = cls(**arguments)
            break
        except TypeError as error:
            # What a constructor passes on cannot be seen from outside, until Python objects.
            clash = _CLASH.search(str(error))
            if clash and clash[1] in arguments:
                fixed.append(clash[1])
                del arguments[clash[1]]
            elif missing := _MISSING.search(str(error)):
                raise PPOError(f"{cls.__name__} needs a value for {missing[1]}.") from error
            else:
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
