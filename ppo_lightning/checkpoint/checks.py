"""Whether a checkpoint suits a module."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ppo_lightning.checkpoint.content import stored_spaces
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.config import Settings
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.references import reference_to_plain

# Under other values of these, the same weights would be another policy.
_DEFINING = {
    "network": (
        "hidden_sizes",
        "activation",
        "distribution",
        "memory",
        "memory_size",
        "rescale_actions",
        "share_encoder",
        "critic_only_keys",
    ),
    "normalize": ("observations", "rewards"),
}


def require_same_policy(
    checkpoint: Mapping[str, Any],
    policy: Policy,
    settings: Settings,
    also_fixed: Collection[str] = (),
) -> None:
    """Refuse a checkpoint whose weights would mean something else in `policy`."""
    policy.layout.require_same(stored_spaces(checkpoint), "the checkpoint")
    for group, names in _DEFINING.items():
        for name in (*names, *(also_fixed if group == "network" else ())):
            stored = checkpoint["hyper_parameters"][group][name]
            wanted = reference_to_plain(getattr(getattr(settings, group), name))
            # A user's class may have moved since, so only the shapes below can tell two apart.
            if wanted != stored and not (isinstance(wanted, dict) and isinstance(stored, dict)):
                raise PPOError(
                    f"{group}.{name} cannot change: the checkpoint was trained with {stored!r}, "
                    f"not {wanted!r}."
                )
    theirs, ours = (
        {
            name: getattr(value, "shape", ())
            for name, value in state.items()
            if name.startswith("policy.")
        }
        for state in (checkpoint["state_dict"], policy.state_dict(prefix="policy."))
    )
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            there, here = (
                tuple(shapes[name]) if name in shapes else None for shapes in (theirs, ours)
            )
            raise PPOError(
                f"The network cannot change: {name} has shape {there} in the checkpoint and {here} "
                "here. Check network.encoder, .actor and .critic, and the class that trained it."
            )


def require_same_start(checkpoint: Mapping[str, Any], policy: Policy, settings: Settings) -> None:
    """Also refuse settings that act only at the start of a run, and so would be ignored."""
    require_same_policy(checkpoint, policy, settings, also_fixed=["learn_std", "log_std_init"])
    if settings.seed not in (None, seed := checkpoint[SECTION]["run"]["seed"]):
        raise PPOError(
            f"seed cannot change: the run has {seed}. To start anew from it, use init_from."
        )


def require_resumable(checkpoint: Mapping[str, Any]) -> None:
    for key in ("optimizer_states", "lr_schedulers", "loops"):
        if key not in checkpoint:
            raise PPOError(
                f"The checkpoint has no {key}, as when it was saved with save_weights_only, so its "
                "run cannot be resumed. To start a new run from its weights, use init_from."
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
