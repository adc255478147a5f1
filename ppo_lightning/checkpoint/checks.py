"""Checks whether a checkpoint is compatible with a module."""

from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any

from ppo_lightning.checkpoint.content import stored_spaces
from ppo_lightning.checkpoint.migrations import SECTION, STATISTICS
from ppo_lightning.envs.spaces.layout import require_same
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.policy.saturation import match_saturations
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import reference_to_plain
from ppo_lightning.settings.rules import fields_of
from ppo_lightning.update.preset import stored_values

# The attribute of the module that holds the policy of each group of agents but the first.
MORE_POLICIES = "more_policies"
# The settings that define the policy, and so cannot differ from a checkpoint's.
POLICY_SETTINGS = [name for name, field in fields_of(Settings) if field.metadata["defines_policy"]]


def is_policy_key(key: str) -> bool:
    """Return whether a key of the module's `state_dict` belongs to one of its policies."""
    return key.startswith(("policy.", f"{MORE_POLICIES}."))


def prefixes_of(count: int) -> list[str]:
    """Return the `state_dict` prefix of each policy of a module that has `count` policies."""
    return ["policy.", *(f"{MORE_POLICIES}.{n}." for n in range(count - 1))]


def require_same_policy(
    checkpoint: Mapping[str, Any],
    policies: Mapping[str, Policy],
    spaces: EnvSpaces | MultiAgentSpaces,
    settings: Settings,
    also_fixed: Collection[str] = (),
) -> None:
    """Raise if a checkpoint's spaces, architecture or weight shapes do not match `policies`.

    `also_fixed` names more settings that must match. If the checkpoint's actor ends in an
    `ActionSaturation`, a layer that clips at an earlier action space's bounds, the policy gets one
    too, since no setting describes that layer.
    """
    require_same(
        spaces, stored_spaces(checkpoint), "the checkpoint", settings.sets, for_weights=True
    )
    for name, stored in stored_values(
        checkpoint["hyper_parameters"], [*POLICY_SETTINGS, *also_fixed]
    ).items():
        wanted = reference_to_plain(attrgetter(name)(settings))
        # A user's class may have moved since, so only the shapes below can tell two apart.
        are_classes = name.startswith("network.") and {type(wanted), type(stored)} == {dict}
        # The groups' order decides which weights are whose.
        is_reordered = name == "agents.groups" and repr(wanted) != repr(stored)
        if is_reordered or (wanted != stored and not are_classes):
            raise PPOError(
                f"{name} cannot change: the checkpoint was trained with {stored!r}, not {wanted!r}."
            )
    weights: dict[str, Any] = {}
    for policy, prefix in zip(policies.values(), prefixes_of(len(policies)), strict=True):
        match_saturations(policy, checkpoint["state_dict"], prefix)
        weights |= policy.state_dict(prefix=prefix)
    theirs, ours = (
        {
            # Equal spaces give statistics that fit, though the list at their end may differ.
            name: () if name.endswith(STATISTICS) else getattr(value, "shape", ())
            for name, value in state.items()
            if is_policy_key(name)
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


def require_compatible_warm_start(stored: Settings, wanted: Settings) -> None:
    """Raise if a setting differs that would change what the weights of `init_from` compute.

    A warm start may enlarge the networks, but the stored weights must keep their meaning.
    """
    names = ["network.activation", "network.layer_norm"]
    names += ["network.rescale_actions", "network.share_encoder", "network.shallow_cnn"]
    for name in names + ["normalize.observations"] * isinstance(
        wanted.normalize.observations, bool
    ):
        if (before := attrgetter(name)(stored)) != (now := attrgetter(name)(wanted)):
            raise PPOError(
                f"{name} cannot change: the checkpoint was trained with {before!r}, not {now!r}."
            )


def require_same_start(
    checkpoint: Mapping[str, Any],
    policies: Mapping[str, Policy],
    spaces: EnvSpaces | MultiAgentSpaces,
    settings: Settings,
) -> None:
    """Raise if a resume changes the policy, or a setting that acts only at the start of a run.

    Such a setting, like `seed` or `network.log_std_init`, would be silently ignored.
    """
    require_same_policy(
        checkpoint, policies, spaces, settings, ["network.learn_std", "network.log_std_init"]
    )
    if settings.seed not in (None, seed := checkpoint[SECTION]["run"]["seed"]):
        raise PPOError(
            f"seed cannot change: the run has {seed}. To start anew from it, use init_from."
        )


def require_resumable(checkpoint: Mapping[str, Any]) -> None:
    """Raise if a checkpoint lacks the optimiser, scheduler or loop state that a resume needs."""
    for key in ("optimizer_states", "lr_schedulers", "loops"):
        if key not in checkpoint:
            raise PPOError(
                f"The checkpoint has no {key}, as when it was saved with save_weights_only, so its "
                "run cannot be resumed. To start a new run from its weights, use init_from."
            )


def resume_notes(checkpoint: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    """Yield a message for each way in which a resumed run is not what its settings suggest."""
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    if settings.total_timesteps != stored["total_timesteps"]:
        grows = settings.total_timesteps > stored["total_timesteps"]
        yield (
            f"{'Extending' if grows else 'Shortening'} the run from {stored['total_timesteps']:,} "
            f"to {settings.total_timesteps:,} steps; its schedules are "
            f"{'stretched' if grows else 'compressed'} to fit."
        )
    for rule in run["dropped_rules"]:
        yield f"This run began under a rule that {rule}. That rule is gone, so it goes on without."
    if settings.seed not in (None, run["seed"]):
        yield f"A resumed run keeps its seed, {run['seed']}; seed={settings.seed} is not used."
