"""Feeds the kernels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.envs.steps import Steps
from ppo_lightning.learning.engines.base import Engine
from ppo_lightning.learning.engines.fused import acting, feeding, planned, update
from ppo_lightning.learning.engines.fused.mlp import Mlp
from ppo_lightning.learning.engines.fused.own_loss import OwnLoss
from ppo_lightning.learning.engines.fused.plan import Plan
from ppo_lightning.learning.engines.fused.pointers import box
from ppo_lightning.learning.engines.fused.storage import FlatNetwork, tile_for
from ppo_lightning.learning.engines.obstacles import has_own_loss, is_plain_mlp
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import MEASURES, PassReport, critic_score, summarize
from ppo_lightning.learning.objective import Batch, Targets
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout, join
from ppo_lightning.settings.options import Settings
from ppo_lightning.torch_private import tree_map_only


class FusedEngine(Engine):
    """One all-reduce costs many minibatches, so rank 0 updates for all, and sends the weights."""

    def __init__(
        self, policy: Policy, settings: Settings, host: Host, processes: Processes
    ) -> None:
        super().__init__(policy, settings, host, processes)
        self._actor = FlatNetwork(policy.actor, host.optimizers)
        self._critic = FlatNetwork(policy.critic, host.optimizers)
        self._networks, network = (self._actor, self._critic), settings.network
        self._tile = tile_for([*network.hidden_sizes, *(network.critic_hidden_sizes or ())])
        self._mlps: tuple[Mlp, Mlp] | None = None
        if is_plain_mlp(policy, settings):
            self._mlps = self._actor.as_mlp(self._tile), self._critic.as_mlp(self._tile)
        self._weights = self._actor.weights() | self._critic.weights()
        self._plan = Plan(
            policy.actor, policy.critic, settings.network.share_encoder, self._weights
        )
        self._log_std = self._weights[policy.actor.log_std]
        self._head = feeding.head_for(policy, self._log_std, self._tile)

    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        actor = self._mlps[0] if self._mlps else None
        work = feeding.acting_work(self.policy, actor, self._log_std, steps, noise)
        if self._mlps:
            return acting.act(box(work))
        return planned.act(self._plan, steps, box(work), work.inputs)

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
        if self._mlps is None:
            found = planned.values_of(self._plan, batch, self.settings.batch_size or self._tile)
            with torch.no_grad():
                return self.targets_by_objective(batch, torch.from_numpy(found))
        rollout, features = batch.rollout, batch.inputs.features.numpy()
        values = np.zeros(len(features), np.float32)
        advantages = np.zeros(rollout.n_samples, np.float32)
        if self.processes.rank == 0:
            update.estimate_advantages(
                self._mlps[1],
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
            if rollout.is_endless or self.host.overrides("advantages"):
                with torch.no_grad():
                    return self.targets_by_objective(batch, torch.from_numpy(values))
        values = values[: rollout.n_samples]
        return Targets(*map(torch.from_numpy, (values, advantages, advantages + values)))

    def run_pass(
        self, batch: Batch, targets: Targets, minibatches: Minibatches, coefficients: Coefficients
    ) -> PassReport:
        if self.processes.rank > 0:
            return PassReport(MEASURES, torch.zeros(len(MEASURES)), False)
        samples = feeding.samples_of(batch, targets)
        objective = feeding.objective_of(self.settings, coefficients)
        adams = self._actor.adam(), self._critic.adam()
        if (is_own := has_own_loss(self.host)) or self._mlps is None:
            work = feeding.minibatch_work(
                self.policy, self._log_std, samples, objective, adams, minibatches
            )
            if is_own:
                reached = {
                    tensor: (adam.reached, place)
                    for network, adam in zip(self._networks, adams, strict=True)
                    for place, tensor in enumerate(network.trained)
                }
                own = OwnLoss(self.policy, self.host, self._plan, self._weights, reached, work)
                lesson = batch, targets, minibatches, coefficients
                return planned.own_pass(self._plan, own, *lesson, self.settings)
            return planned.default_pass(
                self._plan, batch, minibatches, work, float(objective.max_kl)
            )
        measures = np.zeros((len(minibatches.bounds) - 1, len(MEASURES)))
        measured, passed = update.run_pass(
            *self._mlps,
            self._head,
            *adams,
            samples,
            minibatches.order,
            minibatches.bounds,
            objective,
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
        if has_own_loss(self.host):
            return super().weights_are_finite()
        return all(np.isfinite(network.parameters).all() for network in self._networks)

    def snapshot(self) -> Callable[[], None]:
        if has_own_loss(self.host):
            # It may train, or change, anything of the module's.
            return super().snapshot()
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
