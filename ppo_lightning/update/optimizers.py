"""An Adam for each network, which goes on holding its parameters when the user changes them."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from ppo_lightning.algorithm.schedules import base_rate
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.settings.options import Settings


def _shares(
    model: nn.Module, policies: Sequence[Policy], settings: Settings
) -> list[list[nn.Parameter]]:
    """What two networks share belongs to the actor's, and what a subclass adds to the first.

    Frozen parameters are held too, so that they learn as soon as they are unfrozen.
    """
    networks = [network for policy in policies for network in (policy.actor, policy.critic)]
    owners: dict[nn.Parameter, int] = {}
    for number, holder in [*enumerate(networks), (0, model)]:
        for parameter in holder.parameters():
            owners.setdefault(parameter, number)
    for policy in policies:
        if not (settings.network.learn_std and len(policy.actor.log_std)):
            del owners[policy.actor.log_std]
    shares: list[list[nn.Parameter]] = [[] for _ in networks]
    for parameter, number in owners.items():
        shares[number].append(parameter)
    return shares


def make_optimizers(
    model: nn.Module, policies: Sequence[Policy], settings: Settings
) -> list[Optimizer]:
    rate = base_rate(settings.learning_rate)
    return [
        Adam([{"params": share}], rate, eps=1e-5, fused=True)
        for share in _shares(model, policies, settings)
    ]


def held_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


class OptimizerSync:
    """Follows the parameters that are added, replaced or unfrozen during a run.

    The default optimisers take them on. The user's own are left as they are, with a warning.
    """

    def __init__(
        self,
        model: nn.Module,
        policies: Sequence[Policy],
        settings: Settings,
        optimizers: Sequence[Optimizer],
        processes: ProcessGroup,
    ) -> None:
        self._model, self._policies, self._settings = model, policies, settings
        self._optimizers, self._processes = optimizers, processes
        self._dealt = _shares(model, policies, settings)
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
        self._dealt = _shares(self._model, self._policies, self._settings)
        for optimizer, share in zip(self._optimizers, self._dealt, strict=True):
            optimizer.param_groups[0]["params"] = list(share)
            for gone in optimizer.state.keys() - set(share):
                del optimizer.state[gone]
