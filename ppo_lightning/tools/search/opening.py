"""Find the study that a call of `tune` resumes, so that another's scores are never mixed in."""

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
    as_it_began,
    as_json,
    record_of,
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
    """Return the study, with the config and the space as it began. It is new if none fits."""
    record, asked = record_of(config, module), BuiltConfig(config, module)
    notes: dict[str, Any] = {}
    for found in studies.studies_in(storage):
        name, attributes = found.study_name, found.user_attrs
        stored = migrations.upgrade_study(name, attributes, record["config"])
        if not (stored and (built := as_it_began(stored, record, asked))):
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
    study.note(notes | {"record": record})
    return study, built, dimensions


def _fingerprint_of_search(built: BuiltConfig, dimensions: Space, seeds: int) -> str:
    """A choice may name code or a file too."""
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
    """Return whether a study that has no record agrees with the config, in all that it has left."""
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
