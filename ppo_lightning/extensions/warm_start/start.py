"""Starts a new run from the weights of an earlier one, as `init_from` asks."""

from collections.abc import Mapping
from typing import Any

from gymnasium.wrappers import FrameStackObservation
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.checkpoint import checks, content
from ppo_lightning.checkpoint.policies import stored_policies
from ppo_lightning.envs.making.wrappers import layers_of
from ppo_lightning.envs.spaces.layout import require_same
from ppo_lightning.errors import PPOError
from ppo_lightning.extensions.warm_start.labels import LabelledPolicy
from ppo_lightning.extensions.warm_start.transfer import transfer_weights
from ppo_lightning.policy.policy import Policy
from ppo_lightning.run.live import LiveRun


def start_from(checkpoint: Mapping[str, Any], module: Any, run: LiveRun) -> None:
    """Warm-start the module's policies from the checkpoint of `init_from`, and log what changed.

    A group takes the stored policy with its name, or else one that shares an agent with it, or else
    the only one. A group with no match starts untrained.
    """
    multi_agent, stored = stored_policies(checkpoint, run.settings)
    if (multi_agent is None) != (run.multi_agent is None):
        require_same(run.spaces, content.stored_spaces(checkpoint), "the checkpoint")
    changes: list[str] = []
    for name, policy in module.group_policies.items():
        sources = [name] if name in stored else []
        if multi_agent and run.multi_agent:
            sources += [
                g
                for g, own in multi_agent.groups.items()
                if {*own} & {*run.multi_agent.groups[name]}
            ]
        if sources := sources or list(stored) * (len(stored) == 1):
            checks.require_compatible_warm_start(stored[sources[0]].settings, run.settings)
            old, new = _with_frames(stored[sources[0]], policy, run)
            if (
                multi_agent
                and run.multi_agent
                and {*multi_agent.groups[sources[0]]} & {*run.multi_agent.groups[name]}
            ):
                old.agents, new.agents = (
                    multi_agent.groups[sources[0]],
                    run.multi_agent.groups[name],
                )
            changes += transfer_weights(old, new)
        else:
            changes.append(f"the group {name} is new, and starts untrained")
    others = {k: v for k, v in checkpoint["state_dict"].items() if not checks.is_policy_key(k)}
    try:
        unused = module.load_state_dict(others, strict=False).unexpected_keys
    except RuntimeError as error:
        raise PPOError(f"init_from cannot keep the subclass's own weights. {error}") from error
    changes += [f"{name} has no place here" for name in unused]
    run.state.arrived_trained = True
    rank_zero_info(
        f"init_from starts from the weights and observation statistics of {run.settings.init_from}"
        + "".join(f"; {change}" for change in dict.fromkeys(changes))
        + ". The scale of the rewards is estimated anew."
    )


def _with_frames(old: Policy, new: Policy, run: LiveRun) -> tuple[LabelledPolicy, LabelledPolicy]:
    """Mark whether the old and the new policy of a warm start see stacked frames, and return both.

    Stacks of different sizes are matched from the newest frame.
    """
    stacked = [policy.settings.env_options.frame_stack > 1 for policy in (old, new)]
    before = {leaf.name: leaf.shape for leaf in old.layout.observations.leaves}
    reshaped = [x for x in new.layout.observations.leaves if before.get(x.name, x.shape) != x.shape]
    if reshaped and not (stacked[1] or run.multi_agent) and (frames := _own_frames(run)):
        for leaf in reshaped:
            if leaf.shape[0] != frames or len(leaf.shape) < 2:
                raise PPOError(
                    f"{leaf.name} has gone from shape {before[leaf.name]} to {leaf.shape}, and a "
                    "wrapper has reshaped its stacked frames, so init_from cannot tell which are "
                    "the newest. Keep the shape, or train both runs with env_options.frame_stack."
                )
        stacked[1] = True
    if stacked[1] and reshaped and all(len(before[x.name]) == len(x.shape) for x in reshaped):
        # The earlier run's environment stacked them by itself.
        stacked[0] = True
    if not reshaped:
        stacked = [False, False]
    return LabelledPolicy(old, stacked[0]), LabelledPolicy(new, stacked[1])


def _own_frames(run: LiveRun) -> int:
    """Return how many frames the environment's own `FrameStackObservation` holds, or 0."""
    if run.source.is_batched:
        return 0
    env = run.source.make_one()
    stacks = [layer for layer in layers_of(env) if isinstance(layer, FrameStackObservation)]
    if not run.source.is_instance:
        env.close()
    return stacks[0].stack_size if stacks else 0
