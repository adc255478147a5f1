"""Makes the default optimisers, and keeps them in step with parameters that change in a run."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ppo_lightning.algorithm.schedules import base_rate
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adam import LeanAdam


def _parameters_by_network(
    model: nn.Module, policies: Sequence[Policy], settings: Settings
) -> list[list[nn.Parameter]]:
    """Return the parameters of each default optimiser: one list for each actor and each critic.

    Parameters that an actor and a critic share go to the actor's optimiser, and those that a
    subclass adds go to the first. Frozen ones are included, so that they learn as soon as they are
    unfrozen.
    """
    networks = [network for policy in policies for network in (policy.actor, policy.critic)]
    owners: dict[nn.Parameter, int] = {}
    for number, holder in [*enumerate(networks), (0, model)]:
        for parameter in holder.parameters():
            owners.setdefault(parameter, number)
    for policy in policies:
        if not (settings.network.learn_std and len(policy.actor.log_std)):
            del owners[policy.actor.log_std]
    by_network: list[list[nn.Parameter]] = [[] for _ in networks]
    for parameter, number in owners.items():
        by_network[number].append(parameter)
    return by_network


def make_optimizers(
    model: nn.Module, policies: Sequence[Policy], settings: Settings
) -> list[Optimizer]:
    """Return an Adam optimiser for the actor and one for the critic of each policy."""
    rate = base_rate(settings.learning_rate)
    return [
        LeanAdam([{"params": parameters}], rate, eps=1e-5, fused=True)
        for parameters in _parameters_by_network(model, policies, settings)
    ]


def held_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Return all the parameters that the `optimizers` update."""
    return [p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]]


class OptimizerSync:
    """Keeps the optimisers in step with parameters that are added, replaced or unfrozen in a run.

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
        self._assigned = _parameters_by_network(model, policies, settings)
        self._trainable = {p: p.requires_grad for p in model.parameters()}

    def follow(self) -> None:
        """Update the optimisers if the model's parameters have changed since the last call."""
        before, self._trainable = (
            self._trainable,
            {p: p.requires_grad for p in self._model.parameters()},
        )
        if self._trainable == before:
            return
        for parameter in self._trainable:
            if parameter not in before:
                # Each process has initialised the new parameter differently.
                parameter.data.copy_(self._processes.broadcast(parameter.data.cpu()))
        self._reassign()
        held = set(held_by(self._optimizers))
        for name, p in self._model.named_parameters():
            if p.requires_grad and p.numel() and not before.get(p) and p not in held:
                warnings.warn(
                    f"{name} has become trainable, but no optimiser holds it, so it will not "
                    "learn. Add it with add_param_group.",
                    stacklevel=1,
                )
                break

    def _reassign(self) -> None:
        """Assign the current parameters to the optimisers, unless those are the user's own."""
        groups = [optimizer.param_groups for optimizer in self._optimizers]
        if [[[*map(id, group["params"])] for group in own] for own in groups] != [
            [[*map(id, parameters)]] for parameters in self._assigned
        ]:
            return
        self._assigned = _parameters_by_network(self._model, self._policies, self._settings)
        for optimizer, parameters in zip(self._optimizers, self._assigned, strict=True):
            optimizer.param_groups[0]["params"] = list(parameters)
            for gone in optimizer.state.keys() - set(parameters):
                del optimizer.state[gone]
