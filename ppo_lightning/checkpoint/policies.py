"""Loads a checkpoint's policies without its module, for a warm start or as opponents."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.checkpoint.checks import prefixes_of
from ppo_lightning.checkpoint.content import stored_arguments, stored_spaces
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.agents import SINGLE_AGENT, lay_out, make_policies
from ppo_lightning.policy.policy import Policy
from ppo_lightning.policy.saturation import match_saturations
from ppo_lightning.settings.options import Settings

# The `network` settings for which a user may give a custom class or module.
CUSTOM_PARTS = ("encoder", "actor", "critic", "memory", "distribution")


def stored_policies(
    checkpoint: Mapping[str, Any], ours: Settings
) -> tuple[MultiAgentSetup | None, dict[str, Policy]]:
    """Rebuild a checkpoint's policies with their weights, without importing custom networks.

    Returns the multi-agent setup, if any, and the policy of each group of agents. A custom part of
    the network, such as an encoder, is taken from the current settings `ours`.
    """
    parts = {
        name: copy.deepcopy(part) if isinstance(part, nn.Module) else part
        for name in CUSTOM_PARTS
        if isinstance(checkpoint["hyper_parameters"]["network"][name], Mapping)
        and (part := getattr(ours.network, name))
    }
    given = {"network": parts, "agents": {"fixed": {}}, "demonstrations": None}
    settings = Settings.among(stored_arguments(checkpoint, given, ()))
    multi_agent, layouts = lay_out(stored_spaces(checkpoint), settings)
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
    return multi_agent, dict(
        zip(multi_agent.groups if multi_agent else [SINGLE_AGENT], policies, strict=True)
    )
