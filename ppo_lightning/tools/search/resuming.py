"""What a search or a comparison records of a config, so that it resumes only for the same one."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from ppo_lightning.checkpoint.content import plain_arguments
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.rules import fields_of
from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.fingerprint import contents_of, fingerprint, registered_as
from ppo_lightning.update.preset import stored_values

_SETTINGS = Settings.__dataclass_fields__


class ConfigRecord(TypedDict):
    """A config as it is stored beside its scores, in JSON."""

    # Its sections, as they were written.
    config: dict[str, Any]
    # The value that each setting took, whether given or not, by its dotted name.
    settings: dict[str, Any]
    # That of its objects, its code and its files. Before version 0.4, there is none to compare.
    fingerprint: str | None


class BuiltConfig(NamedTuple):
    """A config, with the untrained module that it makes."""

    config: RunConfig
    module: PPOModule


def record_of(config: RunConfig, module: PPOModule) -> ConfigRecord:
    own = sorted((k, v) for k, v in config.model.items() if k not in ("env", *_SETTINGS))
    env, trainer = registered_as(config.model.get("env")), sorted(config.trainer.items())
    return ConfigRecord(
        config=as_json(config.plain()),
        settings=settings_in(module.hparams),
        fingerprint=fingerprint(config.module, env, contents_of(module.settings), own, trainer),
    )


def settings_in(hyper_parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting but the seed, as a `ConfigRecord` holds them."""
    names = [name for name, _ in fields_of(Settings) if name != "seed"]
    return as_json(stored_values(hyper_parameters, names))


def as_json(value: Any) -> Any:
    # A NaN becomes text, which equals itself and which any database takes.
    return json.loads(json.dumps(value, default=repr, skipkeys=True), parse_constant=str)


def as_it_began(stored: ConfigRecord, now: ConfigRecord, built: BuiltConfig) -> BuiltConfig | None:
    """Return the config with the settings that its `stored` runs had, or None if it is another.

    A setting that was left out keeps its value, even under a later release's preset or defaults.
    """
    if stored["fingerprint"] not in (None, now["fingerprint"]):
        return None
    if _without(stored["config"], *_SETTINGS) != _without(now["config"], *_SETTINGS):
        return None
    earlier = stored["settings"]
    if stored["fingerprint"]:
        # A setting that has been added since does at its plain default what the runs did.
        earlier = settings_in(plain_arguments(vars(Settings(preset=None)))) | earlier
    if _without(stored["config"], "seed") != _without(now["config"], "seed"):
        return built if now["settings"].items() <= earlier.items() else None
    return _with_settings(built, earlier)


def _without(config: Mapping[str, Any], *names: str) -> dict[str, Any]:
    model = {name: value for name, value in config.get("model", {}).items() if name not in names}
    return {**config, "model": model}


def _with_settings(built: BuiltConfig, earlier: Mapping[str, Any]) -> BuiltConfig | None:
    """Give the config each `earlier` value that it lacks. One may change the preset's others."""
    (config, module), given = built, set[str]()
    while True:
        now = settings_in(module.hparams)
        changes = {name: value for name, value in earlier.items() if now.get(name, value) != value}
        if not changes:
            return BuiltConfig(config, module)
        if given & changes.keys() or any(map(_may_name_code, changes.values())):
            return None
        module.live_run.source.release()
        config, given = config.changed(changes), given | changes.keys()
        module = config.build()


def _may_name_code(value: Any) -> bool:
    """Nothing is imported on the word of a stored file."""
    if isinstance(value, list):
        return any(map(_may_name_code, value))
    return isinstance(value, dict) or (isinstance(value, str) and not value.isidentifier())


def warn_of_unchecked(place: Any) -> None:
    warnings.warn(
        f"{place} is from an earlier version, whose record does not show whether your code, your "
        "objects or your data files have changed since. It resumes as if they had not. If they "
        "have, give another out.",
        stacklevel=1,
    )
