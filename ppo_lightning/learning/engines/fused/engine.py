"""Feeds the kernels."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.config import Settings
from ppo_lightning.envs.steps import Steps
from ppo_lightning.learning.engines.base import Engine
from ppo_lightning.learning.engines.fused import acting, update
from ppo_lightning.learning.engines.fused.heads import Head
from ppo_lightning.learning.engines.fused.pointers import box
from ppo_lightning.learning.engines.fused.storage import FlatNetwork, tile_for
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import KL_MARGIN, MEASURES, PassReport, critic_score, summarize
from ppo_lightning.learning.objective import Batch, Targets
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout, join
from ppo_lightning.torch_private import tree_map_only


class FusedEngine(Engine):
    """One all-reduce costs many minibatches, so rank 0 updates for all, and sends the weights."""

    def __init__(
        self, policy: Policy, settings: Settings, host: Host, processes: Processes
    ) -> None:
        super().__init__(policy, settings, host, processes)
        tile = tile_for(settings.network.hidden_sizes)
        self._actor = actor = FlatNetwork(policy.actor, host.optimizers, tile)
        self._critic = FlatNetwork(policy.critic, host.optimizers, tile)
        self._networks = self._actor, self._critic
        starts = np.cumsum([0, *policy.layout.actions.segments])
        self._head = Head(
            starts,
            actor.parameters[actor.last_tensor],
            actor.gradients[actor.last_tensor],
            np.zeros((2, tile), np.float32),
        )

    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        observations = steps.layout.observations
        # The arrays of a tensor environment on the CPU are viewed, not copied.
        features, masks, actions, commands, log_probs = map(
            np.asarray,
            (
                steps.observations.features,
                steps.masks,
                steps.actions,
                steps.commands,
                steps.log_probs,
            ),
        )
        work = acting.Work(
            self._actor.mlp,
            self._head,
            np.stack([observations.low, observations.high]),
            self.policy.observation_statistics.transform,
            steps.layout.actions.mapping,
            features,
            masks,
            steps.idle,
            noise,
            actions,
            commands,
            log_probs,
            np.zeros((steps.n_envs, observations.width), np.float32),
            np.arange(len(actions)),
        )
        return acting.act(box(work))

    def gather(self, rollout: Rollout, rewards: Tensor) -> tuple[Rollout, Tensor]:
        if self.processes.count == 1:
            return rollout, rewards
        # Arrays pickle in a fraction of the time that tensors take.
        fields = vars(rollout) | {"present": None, "reward_grid": None}
        arrays = tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True), (fields, rewards))
        if not (gathered := self.processes.gather(arrays)):
            return rollout, rewards
        joined = join([Rollout(**fields) for fields, _ in gathered])
        rewards = torch.from_numpy(np.concatenate([rewards for _, rewards in gathered]))
        return joined.replace(present=rollout.present), rewards

    def estimate_advantages(self, batch: Batch) -> Targets:
        rollout, features = batch.rollout, batch.inputs.features.numpy()
        values = np.zeros(len(features), np.float32)
        advantages = np.zeros(rollout.n_samples, np.float32)
        if self.processes.rank == 0:
            update.estimate_advantages(
                self._critic.mlp,
                features,
                np.arange(len(features)),
                rollout.successor.numpy(),
                batch.rewards.numpy(),
                batch.terminal.numpy(),
                rollout.last.numpy(),
                self.settings.gamma,
                self.settings.gae_lambda,
                values,
                advantages,
            )
            if self.host.overrides("advantages"):
                with torch.no_grad():
                    return self.targets_by_objective(batch, torch.from_numpy(values))
        values = values[: rollout.n_samples]
        return Targets(*map(torch.from_numpy, (values, advantages, advantages + values)))

    def run_pass(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        if self.processes.rank > 0:
            return PassReport(MEASURES, torch.zeros(len(MEASURES)), False)
        settings, rollout = self.settings, batch.rollout
        samples = update.Samples(
            batch.inputs.features.numpy(),
            np.zeros((0, 0), bool) if rollout.masks is None else rollout.masks.numpy(),
            rollout.actions.numpy(),
            rollout.log_probs.numpy(),
            targets.advantages.numpy(),
            targets.returns.numpy(),
        )
        objective = update.Objective(
            np.float32(coefficients.clip_range),
            np.float32(coefficients.ent_coef),
            np.float32(settings.vf_coef),
            np.float32(settings.max_grad_norm or math.inf),
            np.float32(KL_MARGIN * (settings.target_kl or math.inf)),
            settings.normalize.advantages,
        )
        measures = np.zeros((len(minibatches.bounds) - 1, len(MEASURES)))
        measured, passed = update.run_pass(
            self._actor.mlp,
            self._critic.mlp,
            self._head,
            self._actor.adam(),
            self._critic.adam(),
            samples,
            minibatches.order,
            minibatches.bounds,
            objective,
            np.zeros(self._actor.mlp.tile, np.float32),
            measures,
        )
        return PassReport(MEASURES, torch.from_numpy(measures[:measured].mean(0)), passed)

    def conclude(self, first_targets: Targets, reports: Sequence[PassReport]) -> dict[str, float]:
        diagnostics = summarize(reports) | critic_score(first_targets, Processes())
        diagnostics, self._actor.parameters[:], self._critic.parameters[:] = (
            self.processes.broadcast((diagnostics, self._actor.parameters, self._critic.parameters))
        )
        return diagnostics

    def weights_are_finite(self) -> bool:
        return all(np.isfinite(network.parameters).all() for network in self._networks)

    def snapshot(self) -> Callable[[], None]:
        arrays = [array for network in self._networks for array in (network.state, network.steps)]
        copies = [array.copy() for array in arrays]

        def restore() -> None:
            for array, saved in zip(arrays, copies, strict=True):
                array[:] = saved

        return restore

    def is_current(self) -> bool:
        policy, optimizers = self.policy, self.host.optimizers
        return self._actor.views(policy.actor, optimizers) and self._critic.views(
            policy.critic, optimizers
        )

    def close(self) -> None:
        for network in self._networks:
            network.release()
