"""Loads the players of `agents.fixed`, from a checkpoint or an import path."""

import functools
from dataclasses import dataclass
from typing import Any

from ppo_lightning.checkpoint.file import digest_of, read_checkpoint
from ppo_lightning.checkpoint.policies import stored_policies
from ppo_lightning.envs.spaces.layout import require_same
from ppo_lightning.envs.spaces.leaves import MultiAgentSpaces
from ppo_lightning.errors import PPOError
from ppo_lightning.multiagent.fixed_players import RANDOM
from ppo_lightning.policy.agents import AgentPolicy, agent_policy
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import resolve


@dataclass
class FixedPlayerLoader:
    """Loads one entry of `agents.fixed` when it is called, for use by `fixed_player`.

    The result is a function, "random", or a checkpoint's policy. A checkpoint is read only once.
    """

    given: Any
    agent: str
    spaces: MultiAgentSpaces
    settings: Settings
    # The hash of the checkpoint's file, once it has been read or a restored run has supplied it.
    digest: str | None = None

    def require_digest(self, digest: str | None) -> None:
        """Record the hash of a fixed opponent's checkpoint, and raise if the file has changed."""
        if digest and self.digest not in (None, digest):
            raise PPOError(
                f"{self.given} has changed since this run played against it, so {self.agent} would "
                "be another opponent. Put the earlier file back. To play against the new one, copy "
                "it to another name, and give that in agents.fixed."
            )
        self.digest = digest or self.digest

    def __call__(self) -> Any:
        if not isinstance(self.given, str):
            return resolve(self.given, "agents.fixed")
        return RANDOM if self.given == RANDOM else self._agent_policy

    @functools.cached_property
    def _agent_policy(self) -> AgentPolicy:
        """The agent's frozen policy from the checkpoint, whose spaces must match this run's."""
        multi_agent, policies = stored_policies(read_checkpoint(self.given), self.settings)
        self.require_digest(digest_of(self.given))
        if multi_agent is None or self.agent not in multi_agent.agents:
            raise PPOError(
                f"agents.fixed gives {self.agent} to {self.given}, which has no such agent."
            )
        require_same(
            self.spaces.agents[self.agent], multi_agent.spaces.agents[self.agent], self.given
        )
        loaded = agent_policy(self.agent, multi_agent, policies)
        loaded.policy.requires_grad_(False).eval()
        return loaded
