"""A user's loss between the kernels: autograd runs through it alone, from the networks' outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppo_lightning import torch_private
from ppo_lightning.learning.adam import step_of
from ppo_lightning.learning.engines import terms
from ppo_lightning.learning.engines.fused import steps
from ppo_lightning.learning.engines.fused.layers.base import Weight
from ppo_lightning.learning.engines.fused.plan import Plan
from ppo_lightning.learning.engines.fused.pointers import Box
from ppo_lightning.learning.engines.fused.storage import as_tensor
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.objective import Minibatch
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
    ) -> tuple[Tensor, terms.Trace]:
        """`results` are the plan's. The user gets copies, which may be kept or changed."""
        hidden, outputs, values = results
        self._rows, self._outputs = minibatch.rows.numpy(), outputs
        log_probs, entropy = (np.empty(len(outputs), np.float32) for _ in range(2))
        steps.head_forward(self._work, self._rows, outputs, log_probs, entropy)
        arrays = log_probs, entropy, values[:, 0].copy(), outputs.copy(), hidden.copy()
        self._leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]
        *numbers, raw, features = self._leaves
        distribution = self._policy.head(raw, self._policy.actor.log_std, minibatch.masks)
        shown = Outputs(numbers[0], numbers[1], numbers[2], distribution, features)
        return terms.joint_loss(self._host.objective, minibatch, shown, vf_coef)

    def descend(self, loss: Tensor) -> None:
        terms.has_gradient(loss, self._policy)
        loss.backward()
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
        found = [
            None if (d := leaf.grad) is None else d.contiguous().numpy() for leaf in self._leaves
        ]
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
