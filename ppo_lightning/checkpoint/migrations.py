"""Upgrades a checkpoint, a search or a comparison from any release to the current format.

A setting or an entry of `RunState` that a file lacks gets its default, so a new one needs no new
format. A format, with its migration here, is for a change in what stored values mean.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from operator import itemgetter
from typing import Any

import torch
from gymnasium.spaces import Sequence
from torch.optim import Optimizer

from ppo_lightning.algorithm.moments import Moments, varies
from ppo_lightning.envs.spaces.images import channels_setting, is_camera, is_image, is_shorter_first
from ppo_lightning.envs.spaces.leaves import leaves_of, rebuild
from ppo_lightning.envs.spaces.observations import observed_leaves
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import GROUPS, Settings
from ppo_lightning.settings.references import holds_unsaved

# The key under which a checkpoint holds the library's own entries.
SECTION = "ppo_lightning"
STATISTICS = "observation_statistics._extra_state"


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint from format version 1, which had no `preset` and a shorter W&B record.

    Its optimiser states also lack the frozen parameters, which `add_frozen_parameters` adds later,
    as each optimiser loads.
    """
    checkpoint["hyper_parameters"]["preset"] = None
    if wandb := checkpoint[SECTION].get("wandb"):
        # Only an offline run has no entity.
        wandb |= {"offline": wandb["entity"] is None, "last": None}


def add_frozen_parameters(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return an old checkpoint's optimiser state, with entries added for the frozen parameters.

    Version 1 of the checkpoint format left them out. This runs as a hook before loading, because
    only the optimiser can say which were frozen.
    """
    (stored, *others), parameters = state_dict["param_groups"], optimizer.param_groups[0]["params"]
    trained = [place for place, parameter in enumerate(parameters) if parameter.requires_grad]
    if others or not len(stored["params"]) == len(trained) < len(parameters):
        return state_dict
    return {
        "state": {trained[index]: state for index, state in state_dict["state"].items()},
        "param_groups": [stored | {"params": list(range(len(parameters)))}],
    }


def _from_format_3(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint in place from format version 3.

    A resume replays the episodes in progress: their old default length limit is unset, and they get
    blank observation checksums. That format's policies also added 1e-8 to each variance when
    normalising observations. It is added to the stored variances, so that they act as they did.
    """
    if (options := checkpoint["hyper_parameters"]["env_options"])["replay_limit"] == 10_000:
        options["replay_limit"] = None
    for collector_state in checkpoint[SECTION]["run"]["collector_states"]:
        # A checksum of 0 stands for an observation that is not known.
        for episodes in collector_state.get("matches", [collector_state]):
            if "commands" in episodes:
                episodes["checksums"] = torch.zeros(len(episodes["commands"]))
    members = checkpoint[SECTION]["run"]["features"].get("multiagent", {}).get("pool", {})
    pool = [one for member in members.values() for one in member]
    # `WeightAveraging` keeps the weights that are being trained under a key of its own.
    for weights in checkpoint["state_dict"], checkpoint.get("current_model_state", {}), *pool:
        for name in [name for name in weights if name.endswith(STATISTICS)]:
            weights[name] = weights[name].clone()
            mean, variance = weights[name].numpy()[1:].reshape(2, len(weights[name]) // 2)
            variance += 1e-8 * varies(Moments(0, mean, variance), is_float64=True)


def _from_format_4(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint from format version 4, so that its policy reads observations as before.

    That format took an image's shorter end for the channels, gave no CNN to a camera without
    bounds, and ignored the order of elements in every `Sequence`. These become its settings.
    """
    stored, spaces = checkpoint["hyper_parameters"], checkpoint[SECTION]["spaces"]
    is_multi_agent, frames = isinstance(spaces, Mapping), stored["env_options"]["frame_stack"]
    agents = spaces["agents"].values() if is_multi_agent else [spaces]
    leaves = [leaf for own, _ in agents for leaf in observed_leaves(rebuild(own), (), frames)]
    state = (
        leaves_of(rebuild(spaces["state"]), "observation")
        if is_multi_agent and spaces["state"]
        else []
    )
    images = {leaf: is_shorter_first(leaf) for leaf in leaves + state if is_image(leaf)}
    stored["network"]["channels"] = channels_setting(images)
    if any(map(is_camera, leaves + state)):
        stored["network"]["cameras"] = False
    choose_from = stored["sets"]["choose_from"]
    chosen = choose_from.values() if isinstance(choose_from, Mapping) else [choose_from]
    unchosen = [leaf for leaf in leaves if leaf.key not in chosen] + state
    if any(isinstance(leaf.space, Sequence) for leaf in unchosen):
        stored["sets"]["ordered"] = ()
    _drop_rules_of_format_4(checkpoint)


def _gather_features(run: dict[str, Any]) -> None:
    """Move each feature's state into `run["features"]`. Up to format 4 it was at the top level."""
    run.pop("horizons", None)
    run["collector_states"] = run.pop("bookmarks", [])
    features = run["features"] = {}
    pool, are_rivals = run.pop("pool", {}), run.pop("are_rivals", False)
    if pool or are_rivals:
        features["multiagent"] = {"pool": pool, "are_rivals": are_rivals}
    if clone := run.pop("clone", {}):
        features["clone_penalty"] = {"weights": clone}
    controllers, critics = run.pop("controllers", {}), run.pop("cost_critics", {})
    if controllers:
        features["constraints"] = {"controllers": controllers, "critics": critics, "evaluator": {}}
    names = {"visited": "visited", "visits": "visits", "reward_spreads": "reward_spread"}
    for old, new in (names | {"homing_stages": "stage", "goals": "goals"}).items():
        for group, value in run.pop(old, {}).items():
            features.setdefault("novelty", {"groups": {}})["groups"].setdefault(group, {})[new] = (
                value
            )


def _drop_rules_of_format_4(checkpoint: dict[str, Any]) -> None:
    """Remove the state of three discontinued training heuristics from a checkpoint of format 4.

    One lowered gamma permanently in short episodes, one sized the novelty bonus by the control
    cost, and one counted the cost of exploration noise against a constraint. Each is noted, so that
    a resume can tell the user that it is gone.
    """
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    if stored["update"]["fit_horizon"]:
        stored["update"]["fit_horizon"] = False
        run["dropped_rules"].append("lowered gamma and gae_lambda in short episodes")
    groups = run["features"].get("novelty", {}).get("groups", {}).values()
    if any("stage" in one for one in groups):
        run["dropped_rules"].append("sized the novelty bonus by the share of control cost")
    for one in groups:
        # A policy that has been learning from rewards cannot show what random play earns.
        if one.pop("stage", "rewarded") == "rewarded":
            one["prize"] = None
    controllers = run["features"].get("constraints", {}).get("controllers", {})
    for controller in controllers.values():
        del controller["gap"], controller["error"]
    if controllers:
        run["dropped_rules"].append("counted the cost of exploration noise against a constraint")
    # Nothing recorded whether every info held the constraints' keys.
    run["sparse_costs"] = sorted(controllers)
    # The first returns were those that ended first, and so the shortest.
    run["first_returns"] = []
    # Ten episodes judged its best policy, which is too few to show that a constraint holds.
    for saver in checkpoint.get("callbacks", {}).values() if controllers else ():
        if isinstance(saver, dict) and {"best_score", "excess"} <= saver.keys():
            saver["excess"] += 1


# Format 2 needs no migration, because it only lacks a setting.
_MIGRATIONS = {1: _from_format_1, 3: _from_format_3, 4: _from_format_4}
FORMAT_VERSION = 5


def _add_defaults(checkpoint: dict[str, Any], name: str) -> None:
    """Fill in the settings and run state that a checkpoint lacks, and raise for unknown entries."""
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    settings = asdict(Settings(preset=None))
    parts = [(stored.setdefault(group, {}), settings[group]) for group in GROUPS]
    for part, defaults in [*parts, (run, vars(RunState(run["seed"])))]:
        if unknown := part.keys() - defaults.keys():
            raise PPOError(
                f"{name} holds {min(unknown)}, from a newer ppo-lightning. Upgrade ppo-lightning."
            )
        part |= defaults | part
    stored |= settings | stored


def upgrade(checkpoint: Any, name: str = "The file") -> None:
    """Upgrade a checkpoint to the current format in place, or raise if it is invalid or too new."""
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    version = section.get("format_version") if isinstance(section, dict) else None
    if not isinstance(version, int) or version < 1:
        raise PPOError(f"{name} is not a checkpoint of ppo-lightning.")
    if version > FORMAT_VERSION:
        raise PPOError(
            f"{name} has checkpoint format {version}, from a newer ppo-lightning; this one reads "
            f"up to format {FORMAT_VERSION}. Upgrade ppo-lightning."
        )
    try:
        if version <= 4:
            _gather_features(checkpoint[SECTION]["run"])
        _add_defaults(checkpoint, name)
        for source, migrate in _MIGRATIONS.items():
            if version <= source:
                migrate(checkpoint)
        itemgetter("state_dict")(checkpoint)
        itemgetter("env")(checkpoint["hyper_parameters"])
        itemgetter("spaces", "run", "precision")(checkpoint[SECTION])
    except KeyError as error:
        raise PPOError(f"{name} is incomplete: it has no {error}.") from error
    checkpoint[SECTION]["format_version"] = FORMAT_VERSION


# What `compare` and `tune` store: since version 0.4, a `ConfigRecord` (tools/search/resuming.py).


def _record_without_fingerprint(
    config: dict[str, Any], settings: dict[str, Any], is_from_0_1: bool
) -> dict[str, Any]:
    """Rebuild the config description that an old hyperparameter search or comparison lacks.

    Returns the fields of a `ConfigRecord`: the config, its settings, and no identifying hash.
    Version 0.1 used no preset of hyperparameters by default, so its settings get `preset=None`.
    """
    if is_from_0_1 and config.get("model", {}).get("preset") is None:
        settings = settings | {"preset": None}
    return {"config": config, "settings": settings, "fingerprint": None}


def upgrade_comparison(stored: Any, settings: dict[str, Any]) -> Any:
    """Upgrade a `compared.json`, which says what config a comparison's runs were trained with.

    Returns its content in today's form, or None if it identifies no config. The file used to hold
    the config alone, so the `settings` are taken from one of the runs' checkpoints.
    """
    if not isinstance(stored, dict):
        return None
    if stored.keys() == {"config", "settings", "fingerprint"}:
        return stored
    config = {key: stored[key] for key in ("module", "model", "trainer") if key in stored}
    # Version 0.1 took any two objects of one name for the same, and so may have mixed their runs.
    if "fingerprint" not in stored and holds_unsaved(config):
        return None
    is_from_0_1 = stored.get("began_in_0.1", "fingerprint" not in stored)
    return _record_without_fingerprint(config, settings, is_from_0_1)


def upgrade_study(name: str, attributes: Mapping[str, Any], config: dict[str, Any]) -> Any:
    """Return the description of the config that an Optuna study tuned, to resume that search.

    An older study stores none, and gets the one that it would have had for `config`, or None if it
    cannot be a search of `config`. `is_study_of_0_1` or `trials_fit` must then show that it belongs
    to that config.
    """
    if "record" in attributes:
        return attributes["record"]
    is_from_0_1 = not name.endswith(attributes.get("fingerprint", "none")[:12])
    if is_from_0_1 and config.get("model", {}).get("preset"):
        return None
    return _record_without_fingerprint(config, {}, is_from_0_1)


def is_study_of_0_1(name: str, config: dict[str, Any], seeds: int, space: str) -> bool:
    """Return whether `name` is what version 0.1 called the Optuna study that tunes `config`.

    That name was a hash of the config, the number of seeds and the search space. Only a config with
    `preset=None` can match, since that version used no preset of hyperparameters by default.
    """
    model = dict(config.get("model", {}))
    if model.pop("preset", "auto") is not None or holds_unsaved(config):
        return False
    # The hash is of the space's repr, in which a class had another name.
    space = space.replace("NumericRange(", "Range(")
    key = json.dumps([[config | {"model": model}, seeds], space], sort_keys=True, default=repr)
    return name == f"ppo-lightning-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def trials_fit(
    trials: list[Any], seeds: int, distributions: dict[str, Any], start: dict[str, Any]
) -> bool:
    """Return whether Optuna trials match a search's space, seed count and starting values.

    Only what the trials record can be checked. Versions 0.2 and 0.3 stored nothing else of a
    search, besides a hash that cannot be computed again.
    """
    for trial in trials:
        changes = trial.user_attrs.get("changes")
        if changes and trial.distributions not in ({}, distributions):
            return False
        if not trial.distributions.items() <= distributions.items():
            return False
        if changes == {} and trial.params and trial.params | start != trial.params:
            return False
        if trial.state.name == "COMPLETE" and trial.last_step != seeds:
            return False
    return bool(trials)


def parse_study_score(text: str) -> Any:
    """Parse a training run's score from the text in which an Optuna study stores it.

    It is JSON, except that version 0.1 wrote a Python float, such as `nan`.
    """
    return json.loads(text) if "{" in text else float(text)


def upgrade_score(stored: Any, has_several_agents: bool) -> dict[str, Any] | None:
    """Upgrade a run's final score, as a search or comparison stored it, to a dict of measures.

    The dict has the fields of `RunScore`. Version 0.1 stored one number, and None is returned if
    its meaning is in doubt: in a multi-agent environment it could be the mean return or the score
    against a random player, and a NaN could be any failure.
    """
    if isinstance(stored, dict):
        return stored
    return None if has_several_agents or not math.isfinite(stored) else {"mean_return": stored}
