"""An Adam for each network, which goes on holding its parameters when the user changes them."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ppo_lightning.algorithm.schedules import base_rate
from ppo_lightning.config import Settings
from ppo_lightning.learning.adam import LeanAdam
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import Processes


def _shares(model: nn.Module, policy: Policy, settings: Settings) -> list[list[nn.Parameter]]:
    """Whatever the networks share belongs to the actor's, as does what a subclass adds.

    Frozen parameters are held too, so that they learn as soon as they are unfrozen.
    """
    actor = dict.fromkeys(policy.actor.parameters())
    critic = dict.fromkeys(p for p in policy.critic.parameters() if p not in actor)
    actor |= dict.fromkeys(p for p in model.parameters() if p not in critic)
    if not (settings.network.learn_std and len(policy.actor.log_std)):
        del actor[policy.actor.log_std]
    return [list(actor), list(critic)]


def make_optimizers(model: nn.Module, policy: Policy, settings: Settings) -> list[Optimizer]:
    rate = base_rate(settings.learning_rate)
    return [
        LeanAdam([{"params": share}], rate, eps=1e-5, fused=True)
        for share in _shares(model, policy, settings)
    ]


def held_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


class Membership:
    """Follows the parameters that are added, replaced or unfrozen during a run.

    The default optimisers take them on. The user's own are left as they are, with a warning.
    """

    def __init__(
        self,
        model: nn.Module,
        policy: Policy,
        settings: Settings,
        optimizers: Sequence[Optimizer],
        processes: Processes,
    ) -> None:
        self._model, self._policy, self._settings = model, policy, settings
        self._optimizers, self._processes = optimizers, processes
        self._dealt = _shares(model, policy, settings)
        self._trainable = {p: p.requires_grad for p in model.parameters()}

    def follow(self) -> None:
        before, self._trainable = (
            self._trainable,
            {p: p.requires_grad for p in self._model.parameters()},
        )
        if self._trainable == before:
            return
        for parameter in self._trainable:
            if parameter not in before:
                # Each process has drawn its own.
                parameter.data.copy_(self._processes.broadcast(parameter.data.cpu()))
        self._deal()
        held = set(held_by(self._optimizers))
        for name, p in self._model.named_parameters():
            if p.requires_grad and p.numel() and not before.get(p) and p not in held:
                warnings.warn(
                    f"{name} has become trainable, but no optimiser holds it, so it will not "
                    "learn. Add it with add_param_group.",
                    stacklevel=1,
                )
                break

    def _deal(self) -> None:
        groups = [optimizer.param_groups for optimizer in self._optimizers]
        if [[[*map(id, group["params"])] for group in own] for own in groups] != [
            [[*map(id, share)]] for share in self._dealt
        ]:
            return
        self._dealt = _shares(self._model, self._policy, self._settings)
        for optimizer, share in zip(self._optimizers, self._dealt, strict=True):
            optimizer.param_groups[0]["params"] = list(share)
            for gone in optimizer.state.keys() - set(share):
                del optimizer.state[gone]
