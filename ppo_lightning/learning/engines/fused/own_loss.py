"""A user's loss between the kernels: autograd runs through it alone, from the networks' outputs."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppo_lightning import torch_private
from ppo_lightning.learning.adam import step_of
from ppo_lightning.learning.engines.fused import steps
from ppo_lightning.learning.engines.fused.layers.base import Weight
from ppo_lightning.learning.engines.fused.plan import Plan
from ppo_lightning.learning.engines.fused.pointers import Box
from ppo_lightning.learning.engines.fused.storage import as_tensor
from ppo_lightning.learning.engines.terms import no_gradient
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import MEASURES, POLICY_LOSS, VALUE_LOSS, own_terms
from ppo_lightning.learning.objective import Minibatch, require_scalars
from ppo_lightning.learning.optimizers import held_by
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy


class NeedsWholeGraph(BaseException):
    """The loss takes derivatives by itself. No `except Exception` of the user's may swallow it."""


class WatchForDerivatives(TorchFunctionMode):
    """They would end at the outputs, and with `allow_unused` be zero in silence."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise NeedsWholeGraph
        return func(*args, **kwargs or {})


def _leaf(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).requires_grad_()


class _LateOutputs(Outputs):
    """Few losses read `distribution` or `features`, so those are made when they are read."""

    _policy: Policy
    _masks: Tensor | None
    _arrays: list[np.ndarray]

    @classmethod
    def late(
        cls, leaves: list[Tensor], policy: Policy, masks: Tensor | None, arrays: list[np.ndarray]
    ) -> Self:
        """`arrays` are the actor's last hidden layer and its outputs."""
        log_probs, entropy, values = leaves
        vars(outputs := cls.__new__(cls)).update(
            log_probs=log_probs, entropy=entropy, values=values
        )
        vars(outputs).update(_policy=policy, _masks=masks, _arrays=arrays)
        return outputs

    @functools.cached_property
    def features(self) -> Tensor:
        return _leaf(self._arrays[0])

    @functools.cached_property
    def raw(self) -> Tensor:
        return _leaf(self._arrays[1])

    @functools.cached_property
    def distribution(self) -> Any:
        # It may first be read where gradients are off.
        with torch.enable_grad():
            return self._policy.head(self.raw, self._policy.actor.log_std, self._masks)


class OwnLoss:
    """For one pass. On each minibatch, `forward` and then `descend`."""

    def __init__(
        self, policy: Policy, host: Host, plan: Plan, weights: Mapping[Tensor, Weight], work: Box
    ) -> None:
        self._policy, self._host, self._plan, self._work = policy, host, plan, work
        self._weights, self._actors = weights, set(policy.actor.parameters())
        everything = dict.fromkeys([*host.model.parameters(), *held_by(host.optimizers)])
        self._others = [parameter for parameter in everything if parameter not in weights]
        self._steps = [step_of(optimizer) for optimizer in host.optimizers]
        for parameter in everything:
            parameter.grad = None

    def forward(
        self, minibatch: Minibatch, results: tuple[np.ndarray, ...], vf_coef: float
    ) -> dict[str, float]:
        """The minibatch's measures. `results` are the plan's, and the user gets copies."""
        hidden, self._outputs, values = results
        self._rows, measured = minibatch.rows.numpy(), np.zeros(len(MEASURES))
        arrays = np.empty((3, len(values)), np.float32)
        steps.head_forward(self._work, self._rows, self._outputs, values, arrays, measured)
        self._leaves = [_leaf(arrays[0]), _leaf(arrays[1]), _leaf(arrays[2])]
        copies = [hidden.copy(), self._outputs.copy()]
        self._shown = _LateOutputs.late(self._leaves, self._policy, minibatch.masks, copies)
        self._terms = self._host.objective.loss(minibatch, self._shown)
        require_scalars(self._terms)
        numbers = {name: term.item() for name, term in self._terms.items()}
        found = dict(zip(MEASURES, measured.tolist(), strict=True)) | own_terms(numbers)
        found[POLICY_LOSS] = numbers.get(POLICY_LOSS, found[POLICY_LOSS])
        if VALUE_LOSS in numbers and vf_coef:
            found[VALUE_LOSS] = numbers[VALUE_LOSS] / vf_coef
        return found | {"loss": sum(numbers.values())}

    def descend(self) -> None:
        roots = [term for term in self._terms.values() if term.requires_grad]
        if not roots:
            raise no_gradient()
        torch_private.backward(roots)
        moves_actor, moves_critic = self._through_the_networks()
        # The loss may also have used the parameters directly, as a weight penalty does.
        for tensor, weight in self._weights.items():
            if (direct := tensor.grad) is not None:
                as_tensor(weight.gradient, tensor).add_(direct)
                moves_actor |= tensor in self._actors
                moves_critic |= tensor not in self._actors
                tensor.grad = None
        gradients = [p.grad for p in self._others if p.grad is not None]
        if not gradients:
            steps.descend(self._work, 0.0, moves_actor, moves_critic)
            return
        squares = sum(norm.item() ** 2 for norm in torch_private.norms(gradients))
        if (scale := steps.descend(self._work, squares, moves_actor, moves_critic)) < 1:
            torch_private.scale_in_place(gradients, torch.scalar_tensor(scale))
        # An optimiser passes over what has no gradient, and so over the kernels' parameters.
        for step in self._steps:
            step()
        for parameter in self._others:
            parameter.grad = None

    def _through_the_networks(self) -> tuple[bool, bool]:
        """Whether the loss has reached the actor, and the critic."""
        leaves = [*self._leaves, *map(vars(self._shown).get, ("raw", "features"))]
        gradients = [None if leaf is None else leaf.grad for leaf in leaves]
        found = [None if d is None else np.ascontiguousarray(d.numpy()) for d in gradients]
        d_log_probs, d_entropy, d_values = (
            np.zeros(len(self._rows), np.float32) if d is None else d for d in found[:3]
        )
        d_raw, d_hidden = found[3:]
        steps.head_backward(self._work, self._rows, d_log_probs, d_entropy, self._outputs)
        if d_raw is not None:
            self._outputs += d_raw
        self._plan.backward(d_hidden, self._outputs, d_values[:, None].copy())
        reaches_critic = found.pop(2) is not None
        shared = reaches_critic and self._plan.shares_weights
        return shared or any(d is not None for d in found), reaches_critic
