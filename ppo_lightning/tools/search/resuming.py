"""Records the config of a search or a comparison, so that only the same config resumes it."""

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
    """A JSON record of a config, stored beside its scores to tell whether its runs can resume."""

    # The config's sections, as they were written.
    config: dict[str, Any]
    # The value that each setting took, whether given or not, by its dotted name.
    settings: dict[str, Any]
    # The hash of its objects, code and files. Records from before version 0.4 have none.
    fingerprint: str | None


class BuiltConfig(NamedTuple):
    """A config, with the untrained module that it makes."""

    config: RunConfig
    module: PPOModule


def record_of(config: RunConfig, module: PPOModule) -> ConfigRecord:
    """Return the record by which a later `compare` or `tune` recognises this config to resume it.

    It holds the config, each setting's value in the `module` built from it, and a hash of its
    objects, code and files.
    """
    own = sorted((k, v) for k, v in config.model.items() if k not in ("env", *_SETTINGS))
    env, trainer = registered_as(config.model.get("env")), sorted(config.trainer.items())
    return ConfigRecord(
        config=as_json(config.plain()),
        settings=settings_in(module.hparams),
        fingerprint=fingerprint(config.module, env, contents_of(module.settings), own, trainer),
    )


def settings_in(hyper_parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting but the seed as JSON values by dotted name, for comparing configs."""
    names = [name for name, _ in fields_of(Settings) if name != "seed"]
    return as_json(stored_values(hyper_parameters, names))


def as_json(value: Any) -> Any:
    """Return `value` as it would be read back from JSON, so that it compares with stored values."""
    # A NaN becomes text, which equals itself and which any database takes.
    return json.loads(json.dumps(value, default=repr, skipkeys=True), parse_constant=str)


def resumed_config(
    stored: ConfigRecord, now: ConfigRecord, built: BuiltConfig
) -> BuiltConfig | None:
    """Return the config with which to resume earlier runs, or None if they are of another config.

    `stored` records the config of those runs, and `now` records the current one, `built`. A setting
    that the config leaves out keeps its stored value, even under a later release's preset or
    defaults.
    """
    if stored["fingerprint"] not in (None, now["fingerprint"]):
        return None
    if _without(stored["config"], *_SETTINGS) != _without(now["config"], *_SETTINGS):
        return None
    earlier = stored["settings"]
    if stored["fingerprint"]:
        # A setting added since then matches the stored runs at its default without a preset.
        earlier = settings_in(plain_arguments(vars(Settings(preset=None)))) | earlier
    if _without(stored["config"], "seed") != _without(now["config"], "seed"):
        return built if now["settings"].items() <= earlier.items() else None
    return _with_settings(built, earlier)


def _without(config: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Return a config's sections without the named entries of `model`."""
    model = {name: value for name, value in config.get("model", {}).items() if name not in names}
    return {**config, "model": model}


def _with_settings(built: BuiltConfig, earlier: Mapping[str, Any]) -> BuiltConfig | None:
    """Rebuild a config with the setting values of the `earlier` runs that it is to resume.

    Return None if that fails. It repeats until nothing differs, because one change may alter what
    the preset (a named set of defaults) chooses for other settings.
    """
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
    """Return whether a setting read from disk could be an import path, or hold one.

    Resuming a comparison or a search must never import code that only a stored record names.
    """
    if isinstance(value, list):
        return any(map(_may_name_code, value))
    return isinstance(value, dict) or (isinstance(value, str) and not value.isidentifier())


def warn_of_unchecked(place: Any) -> None:
    """Warn that results from an earlier version resume without a check for changed code or data."""
    warnings.warn(
        f"{place} is from an earlier version, whose record does not show whether your code, your "
        "objects or your data files have changed since. It resumes as if they had not. If they "
        "have, change `out`.",
        stacklevel=1,
    )
