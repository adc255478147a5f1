"""A run's policies: one for a lone agent, or one for each group of agents."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ppo_lightning.envs.agents import MultiAgentSetup
from ppo_lightning.envs.layout import AGENT, OWN, STATE, Layout
from ppo_lightning.envs.spaces import GameSpaces, Spaces
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.settings.options import AgentOptions, Settings

LONE_AGENT = "agent"


def lay_out(
    spaces: Spaces | GameSpaces, settings: Settings
) -> tuple[MultiAgentSetup | None, list[Layout]]:
    if isinstance(spaces, GameSpaces):
        from ppo_lightning.rollout.games.setup import PettingZooSetup

        return (roster := PettingZooSetup(spaces, settings)), roster.layouts
    for name, value in vars(settings.agents).items():
        if value != getattr(AgentOptions(), name):
            raise PPOError(
                f"agents.{name} is set, but env has a single agent. Leave agents out, or give one "
                "of PettingZoo's environments."
            )
    return None, [Layout(spaces, settings)]


def make_policies(layouts: Sequence[Layout], settings: Settings) -> list[Policy]:
    """Each group has networks of its own, so all but the first get copies of the user's."""
    given = {
        f"network.{name}": part
        for name, part in vars(settings.network).items()
        if isinstance(part, nn.Module)
    }
    copies = [settings.changed(copy.deepcopy(given)) for _ in layouts[1:]]
    return [Policy(*pair) for pair in zip(layouts, [settings, *copies], strict=True)]


class Part(NamedTuple):
    """The policy that plays an agent, and if there are several, its name and place in its group."""

    policy: Policy
    place: int | None = None
    agent: str | None = None


def part_of(agent: Any, roster: MultiAgentSetup | None, policies: Mapping[str, Policy]) -> Part:
    if roster is not None:
        group, place = roster.role_of(agent)
        return Part(
            list(policies.values())[group], place, roster.agents[0] if agent is None else str(agent)
        )
    if agent is not None:
        raise PPOError(f"There is no agent {agent!r}: env has a single agent, so leave it out.")
    return Part(policies[LONE_AGENT])


def as_seen_in(part: Part, observation: Any, state: Any = None) -> tuple[Policy, Any]:
    """The policy, and an agent's observation or a batch of them as that takes it."""
    policy, place, _ = part
    if place is None:
        return policy, observation
    seen = {OWN: observation}
    seen[AGENT] = np.full(policy.layout.observations.batch_in(seen), place)
    return policy, seen if state is None else seen | {STATE: state}
