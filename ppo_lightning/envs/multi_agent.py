"""Defines the interface through which the core uses multi-agent environments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.leaves import MultiAgentSpaces
from ppo_lightning.settings.options import SetOptions, Settings


class MultiAgentSetup(Protocol):
    """Describes the agents of a PettingZoo environment, and supplies all that differs for them.

    A run with a single agent has None in its place. The core's own types are left as `Any` here,
    because they are defined in the layers above.

    Attributes:
        spaces: The spaces of each agent, and of the state.
        agents: The agents' names, in the order of `possible_agents`.
        groups: The agents that share each policy, by the group's name.
        layouts: The layout of each group's policy.
        fixed: The loader of each player of `agents.fixed`, by the agent's index.
        collector: The subclass of `Collector` that steps such environments.
    """

    spaces: MultiAgentSpaces
    agents: list[str]
    groups: dict[str, list[str]]
    layouts: list[SpaceLayout]
    fixed: dict[int, Callable[[], Any]]
    collector: Any

    def role_of(self, agent: Any) -> tuple[int, int]:
        """Return the index of the group whose policy an agent shares, and its index in it."""

    def require_known_sets(self, sets: SetOptions) -> None:
        """Raise if the `sets` settings name an observation key that no agent has.

        Those settings describe observations with a varying number of elements.
        """

    def load_fixed_players(self, settings: Settings, loads_now: bool) -> None:
        """Fill `fixed` with a function that loads the policy of each agent that is not trained.

        Such a policy's checkpoint is read at once with `loads_now`, or else when it first has to
        act.
        """

    def opponent_digests(self) -> dict[str, str | None]:
        """Return, by path, the hash of each checkpoint that controls an untrained agent.

        The hashes show later whether such an opponent has changed.
        """

    def require_opponent_digests(self, digests: Mapping[str, str | None]) -> None:
        """Raise if an untrained agent's checkpoint file no longer has its hash in `digests`."""

    def make_local_runner(self, recipe: Any, made: Iterable[tuple[Any, Any]], watch: Any) -> Any:
        """Return an `EnvRunner` that steps multi-agent environments in this process.

        `made` pairs each environment with the function that recreates it after a failure.
        """

    def make_subprocess_runner(self, recipe: Any, env_identities: Sequence[Any], first: Any) -> Any:
        """Return an `EnvRunner` that makes and steps multi-agent environments in subprocesses."""

    def end_rollout(self, state: Any) -> None:
        """After a rollout, judge from recent episodes whether the agents compete.

        They do if one agent's gain is another's loss.
        """

    def are_rivals(self, state: Any) -> bool:
        """Return whether one agent's gain is another's loss, so that mean returns say nothing."""

    def score_against_others(
        self, envs: Any, policies: Any, ours: Any, state: Any, n_episodes: int, *how: Any
    ) -> tuple[float, float | None]:
        """Return the policy's mean return against a random opponent, and any earlier policies."""
