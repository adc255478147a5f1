"""Whether a checkpoint suits a module."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ppo_lightning.envs.layout import GameSpaces, Spaces, require_same
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.content import stored_spaces
from ppo_lightning.files.checkpoint.migrations import SECTION, STATISTICS
from ppo_lightning.policy.policy import Policy
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import reference_to_plain

# The attribute of the module that holds the policy of each group of agents but the first.
MORE_POLICIES = "more_policies"
# Under other values of these, the same weights would be another policy.
_DEFINING = {
    "network": (
        "hidden_sizes",
        "critic_hidden_sizes",
        "activation",
        "image_features",
        "distribution",
        "memory",
        "memory_size",
        "rescale_actions",
        "share_encoder",
        "mask_as_input",
        "critic_only_keys",
    ),
    "normalize": ("observations", "rewards"),
    "agents": ("groups", "critic"),
}


def is_a_policys(key: str) -> bool:
    """Of a key of the module's `state_dict`."""
    return key.startswith(("policy.", f"{MORE_POLICIES}."))


def require_same_policy(
    checkpoint: Mapping[str, Any],
    policies: Mapping[str, Policy],
    spaces: Spaces | GameSpaces,
    settings: Settings,
    also_fixed: Collection[str] = (),
) -> None:
    """Refuse a checkpoint whose weights would mean something else in `policies`."""
    require_same(spaces, stored_spaces(checkpoint), "the checkpoint")
    for group, names in _DEFINING.items():
        for name in (*names, *(also_fixed if group == "network" else ())):
            stored = checkpoint["hyper_parameters"][group][name]
            wanted = reference_to_plain(getattr(getattr(settings, group), name))
            # A user's class may have moved since, so only the shapes below can tell two apart.
            are_classes = group == "network" and {type(wanted), type(stored)} == {dict}
            # The order of the groups is that of their weights.
            if (
                repr(wanted) != repr(stored)
                if name == "groups"
                else wanted != stored and not are_classes
            ):
                raise PPOError(
                    f"{group}.{name} cannot change: the checkpoint was trained with {stored!r}, "
                    f"not {wanted!r}."
                )
    prefixes = ["policy.", *(f"{MORE_POLICIES}.{n}." for n in range(len(policies) - 1))]
    weights: dict[str, Any] = {}
    for policy, prefix in zip(policies.values(), prefixes, strict=True):
        weights |= policy.state_dict(prefix=prefix)
    theirs, ours = (
        {
            # Equal spaces give statistics that fit, though the list at their end may differ.
            name: () if name.endswith(STATISTICS) else getattr(value, "shape", ())
            for name, value in state.items()
            if is_a_policys(name)
        }
        for state in (checkpoint["state_dict"], weights)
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


def require_same_start(
    checkpoint: Mapping[str, Any],
    policies: Mapping[str, Policy],
    spaces: Spaces | GameSpaces,
    settings: Settings,
) -> None:
    """Also refuse settings that act only at the start of a run, and so would be ignored."""
    require_same_policy(
        checkpoint, policies, spaces, settings, also_fixed=["learn_std", "log_std_init"]
    )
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
