"""A run's policies: one for a lone agent, or one for each group of agents."""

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

LONE_AGENT = "agent"


def lay_out(
    spaces: EnvSpaces | MultiAgentSpaces, settings: Settings
) -> tuple[MultiAgentSetup | None, list[SpaceLayout]]:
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
    """Each group has networks of its own, so all but the first get copies of the user's."""
    given = {
        f"network.{name}": part
        for name, part in vars(settings.network).items()
        if isinstance(part, nn.Module)
    }
    copies = [settings.changed(copy.deepcopy(given)) for _ in layouts[1:]]
    return [Policy(*pair) for pair in zip(layouts, [settings, *copies], strict=True)]


class AgentPolicy(NamedTuple):
    """The policy that plays an agent, and if there are several, its name and place in its group."""

    policy: Policy
    place: int | None = None
    agent: str | None = None


def agent_policy(
    agent: Any, multi_agent: MultiAgentSetup | None, policies: Mapping[str, Policy]
) -> AgentPolicy:
    if multi_agent is not None:
        group, place = multi_agent.role_of(agent)
        return AgentPolicy(
            list(policies.values())[group],
            place,
            multi_agent.agents[0] if agent is None else str(agent),
        )
    if agent is not None:
        raise PPOError(f"There is no agent {agent!r}: env has a single agent, so leave it out.")
    return AgentPolicy(policies[LONE_AGENT])


def policy_input(part: AgentPolicy, observation: Any, state: Any = None) -> tuple[Policy, Any]:
    """The policy, and an agent's observation or a batch of them as that takes it."""
    policy, place, _ = part
    if place is None:
        return policy, observation
    seen = {OWN: observation}
    seen[AGENT] = np.full(policy.layout.observations.batch_in(seen), place)
    return policy, seen if state is None else seen | {STATE: state}
