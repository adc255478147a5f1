"""A user's loss between the kernels: autograd runs through it alone, from the networks' outputs."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ppo_lightning import torch_private
from ppo_lightning.algorithm.losses import POLICY_LOSS, VALUE_LOSS
from ppo_lightning.graph.operation import Value, in_order
from ppo_lightning.graph.tracing import Graph
from ppo_lightning.kernels.updating import Work
from ppo_lightning.learning.adam import step_of
from ppo_lightning.learning.engines import terms
from ppo_lightning.learning.engines.descent import Gradients
from ppo_lightning.learning.engines.kernel_backend import KernelBackend
from ppo_lightning.learning.engines.whole_graph import WholeGraph, outputs_by_autograd, tensors_in
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import own_terms
from ppo_lightning.learning.objective import require_scalars
from ppo_lightning.learning.optimizers import held_by
from ppo_lightning.learning.passes import Lesson
from ppo_lightning.policy.distributions import Distribution
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import Processes

# In what `updating.forward` shows, log p and the entropy come before the program's outputs.
_OUTPUTS = 2


def _leaf(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).requires_grad_()


class _Rows(NamedTuple):
    """What is shown has the `policy`'s outputs, then a row for the `value`, and then `hidden`."""

    policy: Policy
    value: int
    hidden: Value


class _LateOutputs(Outputs):
    """Few losses read `distribution` or `features`, so those are made when they are read.

    `leaves` has each tensor that has been shown so far, by name.
    """

    leaves: dict[str, Tensor]
    _shown: np.ndarray
    _masks: Tensor | None
    _rows: _Rows

    @classmethod
    def late(cls, shown: np.ndarray, masks: Tensor | None, rows: _Rows) -> Self:
        values = shown[rows.value]
        leaves = {"log_probs": _leaf(shown[0]), "entropy": _leaf(shown[1]), "values": _leaf(values)}
        vars(outputs := cls.__new__(cls)).update(
            leaves, leaves=leaves, _shown=shown, _masks=masks, _rows=rows
        )
        return outputs

    @functools.cached_property
    def features(self) -> Tensor:
        hidden = self._rows.hidden
        rows = self._shown[-hidden.size :].T.copy()
        return self.leaves.setdefault("features", _leaf(rows.reshape(-1, *hidden.shape)))

    @functools.cached_property
    def _head(self) -> tuple[Tensor, Distribution]:
        policy, value, _ = self._rows
        raw = _leaf(self._shown[_OUTPUTS:value].T.copy())
        # It may first be read where gradients are off.
        with torch.enable_grad():
            return raw, policy.head(raw, policy.actor.log_std, self._masks)

    @functools.cached_property
    def distribution(self) -> Any:
        swaps = {}
        for name, tensor in tensors_in(self._head[1]).items():
            swaps[tensor] = self.leaves[name] = tensor.detach().requires_grad_()
        return torch_private.tree_map_only(Tensor, lambda t: swaps.get(t, t), self._head[1])

    def derivatives(self, found: Mapping[str, Tensor]) -> np.ndarray:
        """Of the rows that were shown, as far as any were `found` for the leaves."""
        value, (height, samples) = self._rows.value, self._shown.shape
        result = np.zeros((height if "features" in found else value + 1, samples), np.float32)
        for name, row in ("log_probs", 0), ("entropy", 1), ("values", value):
            if name in found:
                result[row] = found[name].numpy()
        if "features" in found:
            result[value + 1 :] = found["features"].flatten(1).numpy().T
        if names := [name for name in found if name in ("categories", "mean")]:
            raw, made = self._head[0], tensors_in(self._head[1])
            torch_private.backward([made[name] for name in names], [found[name] for name in names])
            result[_OUTPUTS:value] = np.asarray(raw.grad).T
        return result


class OwnLoss(KernelBackend):
    """The `Backend` for a loss of the user's. It may also train parameters beside the networks."""

    def __init__(
        self,
        work: Work,
        lesson: Lesson,
        stand_ins: np.ndarray | None,
        gradients: Gradients,
        processes: Processes,
        policy: Policy,
        host: Host,
        graph: Graph,
    ) -> None:
        super().__init__(work, lesson, stand_ins, gradients, processes)
        self._objective = host.objective
        self._shown_rows = _Rows(policy, _OUTPUTS + policy.head.width, graph.hidden)
        self._minibatches, self._height = terms.split(lesson), _OUTPUTS + work.program.n_outputs
        self._everything = [*dict.fromkeys([*host.model.parameters(), *held_by(host.optimizers)])]
        self._others = [
            parameter for parameter in self._everything if parameter not in gradients.of
        ]
        self._steps = [step_of(optimizer) for optimizer in host.optimizers]
        self._reached_by = functools.cache(functools.partial(_reached_by, policy, graph, gradients))
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        for parameter in self._everything:
            parameter.grad = None

    def following_derivatives(self) -> AbstractContextManager[None]:
        """Around the pass, for those that the loss takes by itself."""

        def follow(*args: Any, **kwargs: Any) -> Any:
            self._took_derivatives = True
            return self._whole.run_backward(*args, **kwargs)

        return torch_private.running_backward_by(follow)

    def forward(self, k: int) -> None:  # type: ignore[override]
        minibatch, policy = next(self._minibatches), self._shown_rows.policy
        shown = np.empty((self._height, self._bounds[k + 1] - self._bounds[k]), np.float32)
        super().forward(k, shown)
        self._outputs = _LateOutputs.late(shown, minibatch.masks, self._shown_rows)
        again = functools.partial(outputs_by_autograd, policy, self._lesson, k, minibatch)
        self._whole, self._took_derivatives = WholeGraph(self._outputs.leaves, again), False
        self._terms = self._objective.loss(minibatch, self._outputs)
        require_scalars(self._terms)
        numbers, found = (
            {name: term.item() for name, term in self._terms.items()},
            self._measures[-1],
        )
        found |= own_terms(numbers)
        found[POLICY_LOSS] = numbers.get(POLICY_LOSS, found[POLICY_LOSS])
        if VALUE_LOSS in numbers and (vf_coef := self._lesson.settings.vf_coef):
            found[VALUE_LOSS] = numbers[VALUE_LOSS] / vf_coef
        found["loss"] = sum(numbers.values())

    def backward(self) -> None:
        roots = tuple(term for term in self._terms.values() if term.requires_grad)
        leaves, gradients = self._outputs.leaves, self._gradients
        if not roots:
            raise terms.no_gradient()
        if self._took_derivatives:
            self._clear_gradients()
            for leaf in leaves.values():
                leaf.grad = None
        if self._whole.is_joined or any(map(torch_private.has_gradient_hooks, leaves.values())):
            seeds = tuple(map(torch.ones_like, roots))
            self._whole.run_backward(roots, seeds, False, False, (), True, True)
            gradients.whole.fill(0)
        else:
            torch_private.backward(roots)
            found = {name: d for name, leaf in leaves.items() if (d := leaf.grad) is not None}
            derivatives = self._outputs.derivatives(found)
            self._backward(len(self._distinct), self._columns, self._rows, derivatives)
            gradients.reached[:] = self._reached_by(*found)
        # The loss may also have used the parameters directly, as a weight penalty does.
        for place, parameter in enumerate(gradients.of):
            if (direct := parameter.grad) is not None:
                gradients.add(parameter, direct)
                gradients.reached[place], parameter.grad = 1, None
        self._of_others = [p.grad for p in self._others if p.grad is not None]
        self._average(self._of_others)

    def step(self) -> None:
        if not self._of_others:
            self._step(0.0)
            return
        squares = sum(norm.item() ** 2 for norm in torch_private.norms(self._of_others))
        if (scale := self._step(squares)) < 1:
            torch_private.scale_in_place(self._of_others, torch.scalar_tensor(scale))
        # An optimiser passes over what has no gradient, and so over the kernels' parameters.
        for step in self._steps:
            step()
        for parameter in self._others:
            parameter.grad = None


def _reached_by(policy: Policy, graph: Graph, gradients: Gradients, *names: str) -> np.ndarray:
    """A flag for each trained parameter: whether autograd would reach it from those outputs."""
    ends = {"values": graph.values, "features": graph.hidden}
    ends |= dict.fromkeys(["log_probs", "categories", "mean"], graph.outputs)
    follows_outputs = policy.layout.actions.n_logits or policy.head.limits is not None
    ends["entropy"] = graph.outputs if follows_outputs else None
    operations = in_order(end for name in names if (end := ends[name]))
    reached = {parameter for operation in operations for parameter in operation.parameters}
    if {"log_probs", "entropy"} & {*names}:
        reached.add(policy.actor.log_std)
    return np.array([parameter in reached for parameter in gradients.of], np.float32)
