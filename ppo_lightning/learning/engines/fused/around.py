"""The torch engine for a user's small networks, with kernels for what lies around those.

A call of PyTorch costs more there than its arithmetic. So sampling and the default loss, which are
most of the calls, are left to kernels, and autograd runs through the networks alone.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ppo_lightning import torch_private
from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.steps import Steps
from ppo_lightning.errors import PPOError
from ppo_lightning.learning.adam import clip_gradients
from ppo_lightning.learning.engines.autograd import TorchEngine
from ppo_lightning.learning.engines.fused import acting, feeding
from ppo_lightning.learning.engines.fused.layers.base import Weight
from ppo_lightning.learning.engines.fused.pointers import box
from ppo_lightning.learning.engines.fused.steps import default_loss_backward
from ppo_lightning.learning.engines.fused.update import Adam
from ppo_lightning.learning.engines.obstacles import around_networks, has_own_loss
from ppo_lightning.learning.measures import KL, MEASURES, PassReport
from ppo_lightning.learning.objective import Batch, Targets
from ppo_lightning.policy.modes import evaluating, updating
from ppo_lightning.rollout.minibatches import Minibatches


class AroundNetworks(TorchEngine):
    """It is the plain torch engine whenever the kernels would bypass something of the user's."""

    def _is_free(self) -> bool:
        return not any(around_networks(self.policy, self.host))

    def _log_std(self) -> Weight:
        values = self.policy.actor.log_std.detach().numpy()
        return Weight(values, np.zeros_like(values))

    def _checked(self, outputs: Tensor, rows: int) -> np.ndarray:
        """A copy. The kernels check no bounds, and a network may have been changed."""
        if outputs.shape != (needed := (rows, self.policy.head.width)):
            raise PPOError(f"The actor gives shape {tuple(outputs.shape)}, and needs {needed}.")
        return np.array(outputs.numpy(), np.float32, order="C")

    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        if steps.device is not None or not self._is_free():
            yield from super().act(steps, noise)
            return
        policy, states, inference = self.policy, steps.states, torch.inference_mode()
        work = feeding.acting_work(policy, None, self._log_std(), steps, noise)
        boxed, inputs = box(work), Observations(torch.from_numpy(work.inputs), ())
        with evaluating(policy):
            for t in range(steps.capacity):
                if not acting.read_inputs(boxed, t):
                    return
                memory = None
                if states.shape[1]:
                    rows = steps.rows(t)
                    memory = torch.from_numpy(states[rows] * ~steps.first[rows, None])
                with inference:
                    outputs, memory = policy.step(inputs, memory)
                if memory is not None:
                    states[steps.rows(t + 1)] = memory.numpy()
                if not acting.choose_from(boxed, self._checked(outputs, steps.n_envs), t):
                    return
                yield t

    def run_pass(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        if has_own_loss(self.host) or not self._is_free():
            return super().run_pass(batch, targets, minibatches, coefficients)
        with updating(self.policy):
            return self._default_pass(batch, targets, minibatches, coefficients)

    def _default_pass(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        policy, states, log_std = self.policy, batch.rollout.states, self._log_std()
        objective = feeding.objective_of(self.settings, coefficients)
        # The optimisers step by themselves.
        empty = np.zeros(0, np.float32)
        unused = Adam(
            empty, empty, empty, empty, np.zeros(1, int), empty, empty > 0, 0.0, 0.0, 0.0, 0.0
        )
        samples = feeding.samples_of(batch, targets)
        work = feeding.minibatch_work(
            policy, log_std, samples, objective, (unused, unused), minibatches
        )
        parameters, steps, bounds = self.parameters(), self.host.descent().steps, minibatches.bounds
        measures, passed = [], False
        for k, rows in enumerate(np.split(minibatches.order, bounds[1:-1])):
            inputs = Observations(torch.from_numpy(samples.features[rows]), ())
            memory = None if states is None else states[rows]
            sequences = minibatches.sequences_on(policy.device, k)
            outputs, values = policy.outputs(inputs, memory, sequences)
            d_outputs = self._checked(outputs.detach(), len(rows))
            d_values = np.array(values.detach().numpy(), np.float32).reshape(len(rows))
            measures.append(measured := np.zeros(len(MEASURES)))
            default_loss_backward(work, rows, d_outputs, d_values.reshape(-1, 1), measured)
            if passed := bool(measured[MEASURES.index(KL)] > objective.max_kl):
                break
            for parameter in parameters:
                parameter.grad = None
            ends = zip(
                (outputs, values, policy.actor.log_std),
                (d_outputs, d_values, log_std.gradient.copy()),
                strict=True,
            )
            roots = {end: torch.from_numpy(d) for end, d in ends if end.requires_grad}
            if not roots:
                continue
            torch_private.backward(list(roots), list(roots.values()))
            if limit := self.settings.max_grad_norm:
                clip_gradients(parameters, limit)
            for step in steps:
                step()
        return PassReport(MEASURES, torch.from_numpy(np.mean(measures, 0)), passed)
