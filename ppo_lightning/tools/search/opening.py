"""Finds the Optuna study that `tune` resumes, so that scores of other searches are not mixed in."""

from pathlib import Path
from typing import Any

import optuna

from ppo_lightning.checkpoint import migrations
from ppo_lightning.cli.launch.config import entry
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.yaml_text import read_file
from ppo_lightning.tools.search import study as studies
from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.fingerprint import contents_of, fingerprint
from ppo_lightning.tools.search.resuming import (
    BuiltConfig,
    as_json,
    record_of,
    resumed_config,
    settings_in,
    warn_of_unchecked,
)
from ppo_lightning.tools.search.space import Space, SpaceLike, read_space


def open_search(
    storage: str | None,
    config: RunConfig,
    module: PPOModule,
    space: SpaceLike | None,
    seeds: int,
    out: Path | None,
) -> tuple[studies.Study, BuiltConfig, Space]:
    """Open the stored Optuna study for this config, search space and seed count, or create one.

    Return the study, the config and the search space. When a study resumes, the last two have the
    settings that it began with.
    """
    record, asked = record_of(config, module), BuiltConfig(config, module)
    notes: dict[str, Any] = {}
    for found in studies.studies_in(storage):
        name, attributes = found.study_name, found.user_attrs
        stored = migrations.upgrade_study(name, attributes, record["config"])
        if not (stored and (built := resumed_config(stored, record, asked))):
            continue
        dimensions = read_space(space, *built)
        if stored["fingerprint"]:
            if attributes.get("search") == _fingerprint_of_search(built, dimensions, seeds):
                break
        elif migrations.is_study_of_0_1(name, built.config.plain(), seeds, repr(dimensions)):
            warn_of_unchecked(f"The study {name}")
            break
        # A study of version 0.1 has the setting `preset`, and is known by its name alone.
        elif not stored["settings"] and _seems_to_be_of(found, built, dimensions, seeds, out):
            warn_of_unchecked(f"The study {name}")
            # Its trials may choose the finalists, but only scores of this config are reported.
            notes["rescored"] = True
            break
    else:
        built, dimensions = asked, read_space(space, *asked)
        search = _fingerprint_of_search(built, dimensions, seeds)
        # Processes that begin together must choose the same name.
        key = [record["settings"], record["fingerprint"], search]
        name = studies.PREFIX + studies.digest(key)[:12]
    record["settings"] = settings_in(built.module.hparams)
    values = {setting: entry(built.module.hparams, setting) for setting in dimensions}
    study = studies.Study(storage, name, dimensions, values)
    notes["search"] = _fingerprint_of_search(built, dimensions, seeds)
    study.set_attributes(notes | {"record": record})
    return study, built, dimensions


def _fingerprint_of_search(built: BuiltConfig, dimensions: Space, seeds: int) -> str:
    """Return a hash of the seed count, the search space, and any code or file its choices name."""
    contents = [
        content
        for name, dimension in dimensions.items()
        for value in dimension.extremes()
        for setting, content in contents_of(built.config.changed({name: value}).settings()).items()
        if name.startswith(setting)
    ]
    return fingerprint(seeds, repr(dimensions), contents)


def _seems_to_be_of(
    found: optuna.Study, built: BuiltConfig, dimensions: Space, seeds: int, out: Path | None
) -> bool:
    """Return whether a study from an earlier version appears to be a search of this config.

    Such a study has no record of its config. So its trials are compared with the space and the
    seeds, and any config at `out` must be that of one of its trials.
    """
    config, module = built
    given = {n: entry(module.hparams, n) for n in dimensions if module.settings.was_given(n)}
    start, trials = studies.parameters_for(dimensions, given), found.trials
    if not migrations.trials_fit(trials, seeds, studies.distributions_of(dimensions), start):
        return False
    if not (out and out.exists()):
        return True
    winners = (config.changed(trial.user_attrs.get("changes", {})).plain() for trial in trials)
    try:
        return as_json(read_file(str(out))) in map(as_json, winners)
    except PPOError:
        return False
