"""A checkpoint's policies without its module: to start a run from, or to play against."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.envs.games.roster import Roster
from ppo_lightning.envs.layout import require_same
from ppo_lightning.envs.spaces import GameSpaces
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.checks import prefixes_of
from ppo_lightning.files.checkpoint.content import stored_arguments, stored_spaces
from ppo_lightning.files.checkpoint.file import digest_of, read_checkpoint
from ppo_lightning.policy.cast import LONE_AGENT, Part, lay_out, make_policies, part_of
from ppo_lightning.policy.policy import Policy
from ppo_lightning.policy.saturation import match_saturations
from ppo_lightning.rollout.games.fixed import RANDOM
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import resolve

OWN_PARTS = ("encoder", "actor", "critic", "memory", "distribution")


def stored_policies(
    checkpoint: Mapping[str, Any], ours: Settings
) -> tuple[Roster | None, dict[str, Policy]]:
    """A part that is the user's own is never imported. It is taken to be like that in `ours`."""
    parts = {
        name: copy.deepcopy(part) if isinstance(part, nn.Module) else part
        for name in OWN_PARTS
        if isinstance(checkpoint["hyper_parameters"]["network"][name], Mapping)
        and (part := getattr(ours.network, name))
    }
    given = {"network": parts, "agents": {"fixed": {}}, "demonstrations": None}
    settings = Settings.among(stored_arguments(checkpoint, given, ()))
    roster, layouts = lay_out(stored_spaces(checkpoint), settings)
    with seeded_globals(0):
        policies = make_policies(layouts, settings)
    for policy, prefix in zip(policies, prefixes_of(len(policies)), strict=True):
        weights = checkpoint["state_dict"].items()
        match_saturations(policy, checkpoint["state_dict"], prefix)
        try:
            policy.load_state_dict(
                {k[len(prefix) :]: v for k, v in weights if k.startswith(prefix)}
            )
        except RuntimeError as error:
            raise PPOError(
                "The network cannot change: the checkpoint's weights do not fit. Check "
                f"network.encoder, .actor and .critic, and the class that trained it. {error}"
            ) from error
    return roster, dict(zip(roster.groups if roster else [LONE_AGENT], policies, strict=True))


@dataclass
class FixedPlayer:
    """One of `agents.fixed`. Calling it gives what `fixed_player` takes, read only once."""

    given: Any
    agent: str
    spaces: GameSpaces
    ours: Settings
    # That of a checkpoint's file, once it has been read or a restored run has said what it was.
    digest: str | None = None

    def require_digest(self, digest: str | None) -> None:
        """Take note of the file's digest, and refuse one that differs from an earlier one."""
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
        return RANDOM if self.given == RANDOM else self._part

    @functools.cached_property
    def _part(self) -> Part:
        roster, policies = stored_policies(read_checkpoint(self.given), self.ours)
        self.require_digest(digest_of(self.given))
        if roster is None or self.agent not in roster.agents:
            raise PPOError(
                f"agents.fixed gives {self.agent} to {self.given}, which has no such agent."
            )
        require_same(self.spaces.agents[self.agent], roster.spaces.agents[self.agent], self.given)
        part = part_of(self.agent, roster, policies)
        part.policy.requires_grad_(False).eval()
        return part


def saved_players(roster: Roster | None) -> list[FixedPlayer]:
    """Return the fixed players that are read from a checkpoint."""
    return [
        one
        for one in (roster.fixed.values() if roster else ())
        if isinstance(one, FixedPlayer) and isinstance(one.given, str) and one.given != RANDOM
    ]
