"""A user's loss between the kernels: autograd runs through it alone, from the networks' outputs."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppo_lightning import torch_private
from ppo_lightning.learning.adam import step_of
from ppo_lightning.learning.engines.fused import steps
from ppo_lightning.learning.engines.fused.layers.base import Weight
from ppo_lightning.learning.engines.fused.plan import Plan
from ppo_lightning.learning.engines.fused.pointers import Box
from ppo_lightning.learning.engines.fused.storage import as_tensor
from ppo_lightning.learning.engines.fused.whole_graph import WholeGraph, tensors_in
from ppo_lightning.learning.engines.obstacles import linears_of
from ppo_lightning.learning.engines.terms import no_gradient
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import MEASURES, POLICY_LOSS, VALUE_LOSS, own_terms
from ppo_lightning.learning.objective import Minibatch, require_scalars
from ppo_lightning.learning.optimizers import held_by
from ppo_lightning.policy.distributions import Distribution
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy


def _leaf(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).requires_grad_()


class _LateOutputs(Outputs):
    """Few losses read `distribution` or `features`, so those are made when they are read.

    `leaves` has each tensor that has been shown so far, by name.
    """

    leaves: dict[str, Tensor]
    _late: tuple[Policy, Tensor | None, np.ndarray, np.ndarray]

    @classmethod
    def late(cls, rows: np.ndarray, *late: Any) -> Self:
        """`late` is the policy, the masks, the actor's last hidden layer and its outputs."""
        leaves = {"log_probs": _leaf(rows[0]), "entropy": _leaf(rows[1]), "values": _leaf(rows[2])}
        vars(outputs := cls.__new__(cls)).update(leaves, leaves=leaves, _late=late)
        return outputs

    @functools.cached_property
    def features(self) -> Tensor:
        return self.leaves.setdefault("features", _leaf(self._late[2]))

    @functools.cached_property
    def _head(self) -> tuple[Tensor, Distribution]:
        policy, masks, _, outputs = self._late
        # It may first be read where gradients are off.
        with torch.enable_grad():
            return (raw := _leaf(outputs)), policy.head(raw, policy.actor.log_std, masks)

    @functools.cached_property
    def distribution(self) -> Any:
        swaps = {}
        for name, tensor in tensors_in(self._head[1]).items():
            swaps[tensor] = self.leaves[name] = tensor.detach().requires_grad_()
        return torch_private.tree_map_only(Tensor, lambda t: swaps.get(t, t), self._head[1])

    def through_the_head(self, derivatives: Mapping[str, Tensor]) -> np.ndarray:
        """Those for the actor's outputs, from those for the distribution's leaves."""
        raw, made = self._head[0], tensors_in(self._head[1])
        torch_private.backward([made[name] for name in derivatives], [*derivatives.values()])
        return np.asarray(raw.grad)


class OwnLoss:
    """For one pass. On each minibatch, `forward` and then `descend`.

    `reached` is each trained tensor's flag for Adam, as an array and a place in it.
    """

    def __init__(
        self,
        policy: Policy,
        host: Host,
        plan: Plan,
        weights: Mapping[Tensor, Weight],
        reached: Mapping[Tensor, tuple[np.ndarray, int]],
        work: Box,
    ) -> None:
        self.policy, self._host, self._plan, self._work = policy, host, plan, work
        self._weights, self._reached = weights, reached
        self._everything = list(
            dict.fromkeys([*host.model.parameters(), *held_by(host.optimizers)])
        )
        self._others = [parameter for parameter in self._everything if parameter not in weights]
        self._steps = [step_of(optimizer) for optimizer in host.optimizers]
        self._behind = _tensors_behind(policy, plan.shares_weights)
        self._flagged: list[str] | None = None
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        for parameter in self._everything:
            parameter.grad = None

    def following_derivatives(self) -> AbstractContextManager[None]:
        """Around the pass, for those that the loss takes by itself."""

        def follow(*args: Any, **kwargs: Any) -> Any:
            self._took_derivatives = True
            return self._graph.run_backward(*args, **kwargs)

        return torch_private.running_backward_by(follow)

    def forward(
        self,
        minibatch: Minibatch,
        results: tuple[np.ndarray, ...],
        by_autograd: Callable[[], Outputs],
        vf_coef: float,
    ) -> dict[str, float]:
        """The minibatch's measures. `results` are the plan's, and the user gets copies."""
        hidden, self._outputs, values = results
        self._rows, measured = minibatch.rows.numpy(), np.zeros(len(MEASURES))
        arrays, late = np.empty((3, len(values)), np.float32), (hidden.copy(), self._outputs.copy())
        steps.head_forward(self._work, self._rows, self._outputs, values, arrays, measured)
        self._given = _LateOutputs.late(arrays, self.policy, minibatch.masks, *late)
        self._shown, self._took_derivatives = self._given.leaves, False
        self._graph = WholeGraph(self._shown, by_autograd)
        self._terms = self._host.objective.loss(minibatch, self._given)
        require_scalars(self._terms)
        numbers = {name: term.item() for name, term in self._terms.items()}
        found = dict(zip(MEASURES, measured.tolist(), strict=True)) | own_terms(numbers)
        found[POLICY_LOSS] = numbers.get(POLICY_LOSS, found[POLICY_LOSS])
        if VALUE_LOSS in numbers and vf_coef:
            found[VALUE_LOSS] = numbers[VALUE_LOSS] / vf_coef
        return found | {"loss": sum(numbers.values())}

    def descend(self) -> None:
        roots = tuple(term for term in self._terms.values() if term.requires_grad)
        if not roots:
            raise no_gradient()
        if self._took_derivatives:
            self._clear_gradients()
            for leaf in self._shown.values():
                leaf.grad = None
        if self._graph.is_joined or any(
            map(torch_private.has_gradient_hooks, self._shown.values())
        ):
            seeds = tuple(map(torch.ones_like, roots))
            self._graph.run_backward(roots, seeds, False, False, (), True, True)
            self._flag([])
            for weight in self._weights.values():
                weight.gradient.fill(0)
        else:
            torch_private.backward(roots)
            self._through_the_networks()
        # The loss may also have used the parameters directly, as a weight penalty does.
        for tensor, weight in self._weights.items():
            if (direct := tensor.grad) is not None:
                as_tensor(weight.gradient, tensor).add_(direct)
                flags, place = self._reached[tensor]
                flags[place], self._flagged, tensor.grad = True, None, None
        gradients = [p.grad for p in self._others if p.grad is not None]
        if not gradients:
            steps.descend(self._work, 0.0)
            return
        squares = sum(norm.item() ** 2 for norm in torch_private.norms(gradients))
        if (scale := steps.descend(self._work, squares)) < 1:
            torch_private.scale_in_place(gradients, torch.scalar_tensor(scale))
        # An optimiser passes over what has no gradient, and so over the kernels' parameters.
        for step in self._steps:
            step()
        for parameter in self._others:
            parameter.grad = None

    def _through_the_networks(self) -> None:
        found = {name: d for name, leaf in self._shown.items() if (d := leaf.grad) is not None}
        d_log_probs, d_entropy, d_values = (
            np.ascontiguousarray(found[name].numpy())
            if name in found
            else np.zeros(len(self._rows), np.float32)
            for name in ("log_probs", "entropy", "values")
        )
        steps.head_backward(self._work, self._rows, d_log_probs, d_entropy, self._outputs)
        if parts := {name: d for name, d in found.items() if name in ("categories", "mean")}:
            self._outputs += self._given.through_the_head(parts)
        d_hidden = found["features"].numpy() if "features" in found else None
        self._plan.backward(d_hidden, self._outputs, d_values[:, None].copy())
        self._flag(list(found))

    def _flag(self, names: list[str]) -> None:
        """The tensors behind those outputs are the ones that Adam moves."""
        if names != self._flagged:
            behind = set[Tensor]().union(*(self._behind[name] for name in names))
            for tensor, (flags, place) in self._reached.items():
                flags[place] = tensor in behind
        self._flagged = names


def _tensors_behind(policy: Policy, shares_encoder: bool) -> dict[str, set[Tensor]]:
    """For each output, the parameters that autograd would reach from it."""
    actor, log_std = policy.actor, set[Tensor]([policy.actor.log_std])
    outputs = set[Tensor](actor.parameters()) - log_std
    shared = actor.encoder.parameters() if actor.encoder and shares_encoder else ()
    return {
        "log_probs": outputs | log_std,
        "entropy": (outputs if policy.layout.actions.n_logits else set()) | log_std,
        "categories": outputs,
        "mean": outputs,
        "features": outputs - {*linears_of(actor)[-1].parameters()},
        "values": {*policy.critic.parameters(), *shared},
    }
