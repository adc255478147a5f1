"""Runs a loss that the user has written between the fused forward and backward kernels.

The kernels compute the networks' outputs, autograd differentiates the loss with respect to those,
and the kernels carry that derivative back to the weights.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ppo_lightning import torch_private
from ppo_lightning.algorithm.losses import POLICY_LOSS, VALUE_LOSS
from ppo_lightning.fused.backend import KernelBackend
from ppo_lightning.fused.derivative_guard import DerivativeError, DerivativeGuard
from ppo_lightning.fused.graph.operation import GraphValue, in_order
from ppo_lightning.fused.graph.tracing import TracedGraph
from ppo_lightning.fused.kernels.updating import UpdateWorkspace
from ppo_lightning.fused.optimizer_state import GradientBuffer
from ppo_lightning.policy.distributions import Distribution, Gaussians, MixedDistribution
from ppo_lightning.policy.modes import updating
from ppo_lightning.policy.networks import LastHiddenLayer
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.update import loss_terms
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.diagnostics import custom_terms
from ppo_lightning.update.epochs import EpochData
from ppo_lightning.update.objective import Minibatch, require_scalars
from ppo_lightning.update.optimizers import held_by
from ppo_lightning.update.torch_engine import inputs_of

# In what `updating.forward` shows, log p and the entropy come before the program's outputs.
_OUTPUTS = 2


def _tensors_in(distribution: Distribution) -> dict[str, Tensor]:
    """Return the tensors that a distribution takes from the actor's outputs, by name."""
    if isinstance(distribution, MixedDistribution):
        return _tensors_in(distribution.categoricals) | _tensors_in(distribution.continuous)
    return {"mean" if isinstance(distribution, Gaussians) else "categories": distribution[0]}


class _OutputRows(NamedTuple):
    """Says which rows hold what in the array of network outputs that a custom loss reads.

    The actor's outputs come first, then the critic's value in row `value`, and then the actor's
    last hidden layer, `hidden`.
    """

    policy: Policy
    value: int
    hidden: GraphValue


class _LazyOutputs(Outputs):
    """The `Outputs` that a custom loss gets from the kernels.

    Few losses read `distribution` or `features`, so those are built only when they are read.
    """

    _guard: DerivativeGuard
    _shown: np.ndarray
    _masks: Tensor | None
    _rows: _OutputRows

    @classmethod
    def from_kernel(
        cls, shown: np.ndarray, masks: Tensor | None, rows: _OutputRows, guard: DerivativeGuard
    ) -> Self:
        """Wrap the results of the compiled forward pass as tensors that a loss can differentiate.

        `shown` has each sample's log-probability, entropy and network outputs, in a column.
        """
        arrays = {"log_probs": shown[0], "entropy": shown[1], "values": shown[rows.value]}
        vars(outputs := cls.__new__(cls)).update(
            guard.outputs(arrays), _guard=guard, _shown=shown, _masks=masks, _rows=rows
        )
        return outputs

    @functools.cached_property
    def features(self) -> Tensor:
        """The actor's last hidden layer, with a row for each sample."""
        hidden = self._rows.hidden
        rows = self._shown[-hidden.size :].T.copy()
        return self._guard.intermediate("features", rows.reshape(-1, *hidden.shape))

    @functools.cached_property
    def _head(self) -> tuple[Tensor, Distribution]:
        """The actor's raw outputs as a leaf tensor, and the action distribution made from them."""
        policy, value, _ = self._rows
        raw = torch.from_numpy(self._shown[_OUTPUTS:value].T.copy()).requires_grad_()
        # It may first be read where gradients are off.
        with torch.enable_grad():
            return raw, policy.head(raw, policy.actor.log_std, self._masks)

    @functools.cached_property
    def distribution(self) -> Any:
        """The action distribution for a custom loss, whose gradient is passed back to the actor."""
        swaps = {}
        for name, tensor in _tensors_in(self._head[1]).items():
            swaps[tensor] = self._guard.intermediate(name, tensor.detach().numpy().copy())
        return torch_private.tree_map_only(Tensor, lambda t: swaps.get(t, t), self._head[1])

    def derivatives(self, found: Mapping[str, Tensor]) -> np.ndarray:
        """Pack a custom loss's derivatives into one array, for the compiled backward pass.

        `found` has autograd's derivative for each network output, by name.
        """
        value, (height, samples) = self._rows.value, self._shown.shape
        result = np.zeros((height if "features" in found else value + 1, samples), np.float32)
        for name, row in ("log_probs", 0), ("entropy", 1), ("values", value):
            if name in found:
                result[row] = found[name].numpy()
        if "features" in found:
            result[value + 1 :] = found["features"].flatten(1).numpy().T
        if names := [name for name in found if name in ("categories", "mean")]:
            raw, made = self._head[0], _tensors_in(self._head[1])
            torch_private.backward([made[name] for name in names], [found[name] for name in names])
            result[_OUTPUTS:value] = np.asarray(raw.grad).T
        return result


class CustomLossBackend(KernelBackend):
    """Takes PPO's gradient steps with the user's own loss, and the networks in compiled kernels.

    The loss may also train parameters beside the networks.

    Once the loss has taken a derivative through the networks itself, they run under autograd for
    the rest of the update, since every process must end it on the same engine.
    """

    def __init__(
        self,
        work: UpdateWorkspace,
        epoch_data: EpochData,
        stand_ins: np.ndarray | None,
        gradients: GradientBuffer,
        processes: ProcessGroup,
        policy: Policy,
        adapter: TrainerAdapter,
        graph: TracedGraph,
        guard: DerivativeGuard,
    ) -> None:
        super().__init__(work, epoch_data, stand_ins, gradients, processes)
        self._objective, self._guard = adapter.objective, guard
        self._shown_rows = _OutputRows(policy, _OUTPUTS + policy.head.width, graph.hidden)
        self._minibatches, self._height = (
            loss_terms.split(epoch_data),
            _OUTPUTS + work.program.n_outputs,
        )
        self._everything = [
            *dict.fromkeys([*adapter.model.parameters(), *held_by(adapter.optimizers)])
        ]
        self._others = [
            parameter for parameter in self._everything if parameter not in gradients.of
        ]
        self._steps = [optimizer.step for optimizer in adapter.optimizers]
        self._reached_by = functools.cache(functools.partial(_reached_by, policy, graph, gradients))
        self._clear_gradients()
        guard.begin_epoch()

    def _clear_gradients(self) -> None:
        for parameter in self._everything:
            parameter.grad = None

    def forward(self, k: int) -> None:  # type: ignore[override]
        """Run the networks on minibatch `k`, call the user's loss, and record its terms."""
        minibatch = next(self._minibatches)
        shown = np.empty((self._height, self._bounds[k + 1] - self._bounds[k]), np.float32)
        super().forward(k, shown)
        self._latest = k, minibatch, shown
        self._call_loss(*self._latest)

    def _call_loss(self, k: int, minibatch: Minibatch, shown: np.ndarray) -> None:
        """Call the user's loss on the kernels' outputs, or on PyTorch's if it takes derivatives."""
        self._outputs = _LazyOutputs.from_kernel(
            shown, minibatch.masks, self._shown_rows, self._guard
        )
        if not self._guard.was_tripped:
            try:
                self._terms = self._objective.loss(minibatch, self._outputs)
                require_scalars(self._terms)
            except DerivativeError:
                pass
            except Exception:
                # Plain leaves make a derivative through the networks fail.
                if not self._guard.distrust():
                    raise
                self._call_loss(k, minibatch, shown)
                return
        if self._guard.was_tripped:
            self._terms = self._objective.loss(minibatch, self._outputs_by_autograd(k, minibatch))
            require_scalars(self._terms)
        numbers, found = (
            {name: term.item() for name, term in self._terms.items()},
            self._measures[-1],
        )
        found |= custom_terms(numbers)
        found[POLICY_LOSS] = numbers.get(POLICY_LOSS, found[POLICY_LOSS])
        if VALUE_LOSS in numbers and (vf_coef := self._epoch_data.settings.vf_coef):
            found[VALUE_LOSS] = numbers[VALUE_LOSS] / vf_coef
        found["loss"] = sum(numbers.values())

    def _outputs_by_autograd(self, k: int, minibatch: Minibatch) -> Outputs:
        """Run the networks on minibatch `k` in PyTorch, for a loss that takes derivatives."""
        policy, hidden = self._shown_rows.policy, LastHiddenLayer()
        with hidden.watching(policy.actor), updating(policy):
            distribution, values = policy(*inputs_of(self._epoch_data, k, minibatch))
            return Outputs.of(distribution, minibatch.actions, values, hidden.latest)

    def backward(self) -> None:
        """Compute the gradients: by autograd through the loss, and by kernels through the rest."""
        roots = tuple(term for term in self._terms.values() if term.requires_grad)
        gradients = self._gradients
        if not roots:
            raise loss_terms.no_gradient()
        # The loss may have left gradients of its own.
        self._clear_gradients()
        if (found := self._guard.backward(roots)) is None:
            self._call_loss(*self._latest)
            self.backward()
            return
        if self._guard.was_tripped:
            gradients.whole.fill(0)
        else:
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


def _reached_by(
    policy: Policy, graph: TracedGraph, gradients: GradientBuffer, *names: str
) -> np.ndarray:
    """Return a flag for each trained parameter: whether the named network outputs depend on it.

    Given the outputs that a loss used, such as "values", these are the parameters that Adam steps.
    """
    ends = {"values": graph.values, "features": graph.hidden}
    ends |= dict.fromkeys(["log_probs", "categories", "mean"], graph.outputs)
    follows_outputs = policy.layout.actions.n_logits or policy.head.limits is not None
    ends["entropy"] = graph.outputs if follows_outputs else None
    operations = in_order(end for name in names if (end := ends[name]))
    reached = {parameter for operation in operations for parameter in operation.parameters}
    if {"log_probs", "entropy"} & {*names}:
        reached.add(policy.actor.log_std)
    return np.array([parameter in reached for parameter in gradients.of], np.float32)
