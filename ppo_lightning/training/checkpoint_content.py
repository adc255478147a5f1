"""What ppo-lightning puts in a checkpoint, and what it checks on reading one."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ppo_lightning.config import Settings
from ppo_lightning.envs.layout import Spaces
from ppo_lightning.envs.source import EnvSource, env_to_plain
from ppo_lightning.envs.spaces import describe, rebuild
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.references import (
    Unusable,
    holds_unsaved,
    not_saved,
    reference_to_plain,
    to_plain,
    vet,
)
from ppo_lightning.training.checkpoint_file import FORMAT_VERSION, SECTION
from ppo_lightning.training.state import RunState
from ppo_lightning.validation import Options

GROUPS = ("env_options", "network", "update", "normalize", "evaluation")
_NETWORKS = ("encoder", "actor", "critic")
# Under other values of these, the same weights would be another policy.
DEFINING = {
    "network": (
        "hidden_sizes",
        "activation",
        "memory",
        "memory_size",
        "rescale_actions",
        "share_encoder",
        "critic_only_keys",
    ),
    "normalize": ("observations", "rewards"),
}


def plain_settings(source: EnvSource, settings: Settings, seed: int) -> dict[str, Any]:
    """The arguments of `PPOModule`, as they are logged and stored."""
    plain = {
        name: to_plain(vars(value) if isinstance(value, Options) else value)
        for name, value in vars(settings).items()
    }
    plain["env_options"]["wrappers"] = [
        reference_to_plain(w) for w in settings.env_options.wrappers
    ]
    plain["network"] |= {
        role: reference_to_plain(getattr(settings.network, role)) for role in _NETWORKS
    }
    plain["evaluation"]["env"] = env_to_plain(settings.evaluation.env)
    return {"env": env_to_plain(source.env), **plain, "seed": seed}


def section(policy: Policy, state: RunState, precision: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "spaces": [describe(space) for space in policy.layout.spaces],
        "run": state.to_plain(),
        "precision": precision,
    }


def stored_spaces(checkpoint: Mapping[str, Any]) -> Spaces:
    return Spaces(*map(rebuild, checkpoint[SECTION]["spaces"]))


def stored_arguments(
    checkpoint: Mapping[str, Any], given: Mapping[str, Any], allow_import: Collection[str]
) -> dict[str, Any]:
    """The stored arguments of `PPOModule`, under those `given`, field by field within a group.

    Stored code that is not allowed is replaced by something that raises if it is needed.
    """
    allowed = [allow_import] if isinstance(allow_import, str) else allow_import
    stored = dict(checkpoint["hyper_parameters"])
    stored |= {name: dict(stored[name]) for name in GROUPS}
    options, network, evaluation = stored["env_options"], stored["network"], stored["evaluation"]
    stored["env"] = vet(stored["env"], "env", allowed)
    evaluation["env"] = vet(evaluation["env"], "evaluation.env", allowed)
    network |= {role: vet(network[role], f"network.{role}", allowed) for role in _NETWORKS}
    options["wrappers"] = [vet(w, "env_options.wrappers", allowed) for w in options["wrappers"]]
    lost = [key for key, value in options["kwargs"].items() if holds_unsaved(value)]
    if lost and "kwargs" not in _fields(given.get("env_options")) and "env" not in given:
        error = not_saved(f"env_options.kwargs.{lost[0]}")
        stored["env"] = Unusable(checkpoint["hyper_parameters"]["env"], error)
    for name, value in given.items():
        stored[name] = stored[name] | _fields(value) if name in GROUPS else value
    # The checkpoint's own weights are the ones that count.
    return stored | {"init_from": None}


def _fields(group: Any) -> dict[str, Any]:
    return vars(group) if isinstance(group, Options) else dict(group or {})


def require_fit(
    checkpoint: Mapping[str, Any], module: Any, also_fixed: Collection[str] = ()
) -> None:
    """Refuse a checkpoint whose weights would mean something else in `module`."""
    module.policy.layout.require_same(stored_spaces(checkpoint), "the checkpoint")
    for group, names in DEFINING.items():
        for name in (*names, *(also_fixed if group == "network" else ())):
            stored = checkpoint["hyper_parameters"][group][name]
            wanted = getattr(getattr(module.settings, group), name)
            if wanted != stored:
                raise PPOError(
                    f"{group}.{name} cannot change: the checkpoint was trained with {stored!r}, "
                    f"not {wanted!r}."
                )
    theirs, ours = (
        {name: tuple(value.shape) for name, value in state.items() if name.startswith("policy.")}
        for state in (checkpoint["state_dict"], module.state_dict())
    )
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            raise PPOError(
                f"The network cannot change: {name} has shape {theirs.get(name)} in the checkpoint "
                f"and {ours.get(name)} here. Check network.encoder, .actor and .critic."
            )


def require_unchanged(checkpoint: Mapping[str, Any], module: Any) -> None:
    """Also refuse settings that act only at the start of a run, and so would be ignored."""
    require_fit(checkpoint, module, also_fixed=["learn_std", "log_std_init"])
    if (trained_by := checkpoint[SECTION]["run"]["trained_by"]) not in ("", type(module).__name__):
        raise PPOError(
            f"{trained_by} trained this run, and the command would go on without its methods. "
            f"Resume in Python: trainer.fit({trained_by}(...), ckpt_path=...)."
        )
    if module.settings.seed not in (None, seed := checkpoint[SECTION]["run"]["seed"]):
        raise PPOError(
            f"seed cannot change: the run has {seed}. To start anew from it, use init_from."
        )


def resume_notes(checkpoint: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    """The ways in which a resumed run is not what its settings alone would suggest."""
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    if settings.total_timesteps != stored["total_timesteps"]:
        grows = settings.total_timesteps > stored["total_timesteps"]
        yield (
            f"{'Extending' if grows else 'Shortening'} the run from {stored['total_timesteps']:,} "
            f"to {settings.total_timesteps:,} steps; its schedules are "
            f"{'stretched' if grows else 'compressed'} to fit."
        )
    if settings.seed not in (None, run["seed"]):
        yield f"A resumed run keeps its seed, {run['seed']}; seed={settings.seed} is not used."
