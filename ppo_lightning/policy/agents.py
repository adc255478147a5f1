"""Builds a run's policies, and finds the one that acts for an agent.

A single-agent environment has one policy. A multi-agent one has a policy for each group of agents.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.envs.spaces.layout import AGENT, OWN, STATE, SpaceLayout
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.settings.options import AgentOptions, Settings

SINGLE_AGENT = "agent"


def lay_out(
    spaces: EnvSpaces | MultiAgentSpaces, settings: Settings
) -> tuple[MultiAgentSetup | None, list[SpaceLayout]]:
    """Return the multi-agent setup, or None for a single agent, and each policy's `SpaceLayout`.

    Raises `PPOError` if an `agents` setting is changed for a single-agent environment.
    """
    if isinstance(spaces, MultiAgentSpaces):
        from ppo_lightning.multiagent.setup import PettingZooSetup

        return (multi_agent := PettingZooSetup(spaces, settings)), multi_agent.layouts
    for name, value in vars(settings.agents).items():
        if value != getattr(AgentOptions(), name):
            raise PPOError(
                f"agents.{name} is set, but env has a single agent. Leave agents out, or give one "
                "of PettingZoo's environments."
            )
    return None, [SpaceLayout(spaces, settings)]


def make_policies(layouts: Sequence[SpaceLayout], settings: Settings) -> list[Policy]:
    """Build one `Policy` for each layout.

    Groups of agents do not share networks, so every policy after the first gets deep copies of any
    `nn.Module` that the user gave in the `network` settings.
    """
    user_modules = {
        f"network.{name}": part
        for name, part in vars(settings.network).items()
        if isinstance(part, nn.Module)
    }
    copies = [settings.changed(copy.deepcopy(user_modules)) for _ in layouts[1:]]
    return [Policy(*pair) for pair in zip(layouts, [settings, *copies], strict=True)]


class AgentPolicy(NamedTuple):
    """The policy that acts for one agent.

    In a multi-agent environment, `agent` is the agent's name and `place` is its index within its
    group. Both are None in a single-agent environment.
    """

    policy: Policy
    place: int | None = None
    agent: str | None = None


def agent_policy(
    agent: Any, multi_agent: MultiAgentSetup | None, policies: Mapping[str, Policy]
) -> AgentPolicy:
    """Return the `AgentPolicy` of the named agent. In a single-agent run, `agent` must be None."""
    if multi_agent is not None:
        group, place = multi_agent.role_of(agent)
        return AgentPolicy(
            list(policies.values())[group],
            place,
            multi_agent.agents[0] if agent is None else str(agent),
        )
    if agent is not None:
        raise PPOError(f"There is no agent {agent!r}: env has a single agent, so leave it out.")
    return AgentPolicy(policies[SINGLE_AGENT])


def policy_input(part: AgentPolicy, observation: Any, state: Any = None) -> tuple[Policy, Any]:
    """Return an agent's policy, and its observation or batch of them in that policy's input format.

    A group's policy takes a dict of the agent's own observation, its index in the group and, if
    given, the environment's global `state`. A single agent's observation is returned unchanged.
    """
    policy, place, _ = part
    if place is None:
        return policy, observation
    inputs = {OWN: observation}
    inputs[AGENT] = np.full(policy.layout.observations.batch_in(inputs), place)
    return policy, inputs if state is None else inputs | {STATE: state}
