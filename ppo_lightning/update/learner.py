"""Defines `Learner`, which runs the PPO update of one policy on each rollout."""

import contextlib
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.losses import ENTROPY_LOSS, KL, POLICY_LOSS, VALUE_LOSS
from ppo_lightning.algorithm.moments import Moments, moments_of, pool
from ppo_lightning.algorithm.schedules import ScheduledValues
from ppo_lightning.algorithm.seeds import RandomStream, generator
from ppo_lightning.envs.spaces.arrays import Array, like
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError, diverged
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.behaviours import BehaviourPolicy
from ppo_lightning.rollout.collector import RolloutStatistics
from ppo_lightning.rollout.minibatches import draw_minibatches
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.adaptive_settings import AdaptiveSettings
from ppo_lightning.update.diagnostics import EpochReport
from ppo_lightning.update.engine_selector import engine_selector
from ppo_lightning.update.epochs import EpochData
from ppo_lightning.update.extension import Extension, checked_bonus
from ppo_lightning.update.first_rollout import find_fault, is_pretrained
from ppo_lightning.update.horizon import FiniteHorizon
from ppo_lightning.update.objective import AdvantageEstimates, PreparedRollout, per_sample
from ppo_lightning.update.optimizers import OptimizerSync


class Learner:
    """Runs the PPO update for one actor-critic pair, from scaling rewards to the gradient steps.

    A run has one learner for each group of agents, so usually just one. For each rollout, its
    methods are called in this order:

    1. `begin_rollout` and `act`, to collect the rollout.
    2. `begin_update`, and then, from `PPOModule.training_step`: `prepare`, `estimate_advantages`,
       and `run_pass` once for each epoch.
    3. `conclude`, which checks the result. Up to here, a failed update is undone.
    4. `commit`, which updates the normalisation statistics and the run's state.

    An `Engine` does the arithmetic: the one in update/torch_engine.py, or that in fused/engine.py.
    """

    def __init__(
        self,
        policy: Policy,
        group: int,
        settings: Settings,
        state: RunState,
        adapter: TrainerAdapter,
        processes: ProcessGroup,
        is_auxiliary: bool = False,
    ) -> None:
        """Make the learner for the group of agents with the index `group`.

        An auxiliary learner, such as a cost critic's, does not set a rollout's discounts and value
        scales. It uses those that the policy's own learner has set.
        """
        self.policy, self.state, self._adapter, self._processes = policy, state, adapter, processes
        self.settings = settings
        # The latest update's metrics, which are logged under `train/`.
        self.diagnostics: dict[str, float] = {}
        self._selector = engine_selector(policy, group, settings, state, adapter, processes)
        # The key under which a collector state keeps its unfinished episodes' discounted returns.
        self._returns_key = f"discounted_{group}" if group else "discounted"
        self._group, self._was_endless = group, False
        self.adaptive = AdaptiveSettings(policy, group, settings, state, processes)
        self._horizon = None if is_auxiliary else FiniteHorizon(group, settings, state, processes)
        self.extensions: Sequence[Extension] = ()
        self._is_pretrained = False

    def begin_rollout(self, coefficients: ScheduledValues) -> None:
        """Clear the last update's results, and store the next one's `clip_range` and `ent_coef`."""
        self._coefficients, self.diagnostics = self.adaptive.begin_rollout(coefficients), {}
        self._reports: list[EpochReport] = []
        self._batch: PreparedRollout | None = None
        self._has_terminated = False
        # From each process: its discounted returns' moments, and each environment's latest return.
        self._returns: list[tuple[Moments, np.ndarray]] = []

    def act(self, steps: RolloutBuffer, noise: Array) -> AbstractContextManager[ActionChooser]:
        """Return a context in which the policy chooses the actions for the buffer `steps`."""
        self._is_pretrained = not self.state.rollouts and is_pretrained(self.policy, self.settings)
        return self._selector.for_acting().act(steps, noise)

    def deterministic_behaviour(self) -> BehaviourPolicy:
        """Return a way to take the policy's most likely actions, with the engine of rollouts."""
        return self._selector.for_acting().deterministic_behaviour()

    def begin_update(
        self, undo: contextlib.ExitStack, optimizer_sync: OptimizerSync | None
    ) -> None:
        """Start an update. If it fails, the caller runs the rollback callbacks put on `undo`."""
        self._undo, self._optimizer_sync = undo, optimizer_sync

    @property
    def passes(self) -> int:
        """The number of epochs that have been run on the current rollout."""
        return len(self._reports)

    def prepare(self, rollout: Rollout, rewards: Tensor) -> PreparedRollout:
        """Return the rollout ready for training: observations normalised, and `rewards` scaled.

        The observation statistics stay those under which it was collected. This also sets the
        rollout's gamma and lambda, adds any reward bonuses, and chooses whether PyTorch or compiled
        kernels compute the update.
        """
        rollout.present = self.policy.presenter()
        unscaled = rollout.reward_grid.exact(
            to_numpy(per_sample("rewards", rewards, rollout.log_probs))
        )
        if not np.isfinite(unscaled).all():
            raise PPOError(
                f"rewards() returned {unscaled[~np.isfinite(unscaled)][0]} for a sample."
            )
        self.adaptive.measure(rollout, unscaled)
        if self._horizon:
            self._horizon.set_discounts(rollout)
            unscaled = self._horizon.with_successes_paid(rollout, unscaled)
        self._agree_on_update(rollout, self._discounted_returns(rollout, unscaled))

        moments = functools.reduce(pool, [moments for moments, _ in self._returns])
        # Scale in float64: in float32, a tiny reward and its scale would both be 0.
        self.reward_scale = self.policy.reward_scale(moments)
        if self.settings.update.popart and self.policy.has_seen_rewards:
            # Values in the old unit could outbid a goal's reward, and the policy would avoid it.
            self.policy.critic.scale_outputs(self.policy.reward_scale() / self.reward_scale)
        scaled = unscaled / self.reward_scale
        for extension in self.extensions:
            bonus = extension.bonus(self._group, rollout, scaled, self.reward_scale)
            if bonus is not None:
                scaled = scaled + checked_bonus(extension, bonus, scaled)
        if self._horizon:
            self._horizon.scale_values(rollout)
        offered = [one.shift(self._group, rollout, self._undo) for one in self.extensions]
        if shifts := [shift for shift in offered if shift is not None]:
            rollout.advantage_shift = functools.reduce(torch.add, shifts)
        rewards = like(torch.from_numpy(scaled).to(rollout.log_probs.dtype), rollout.log_probs)
        rollout, rewards = self._engine.gather(rollout, rewards)
        inputs = self.policy.normalize(rollout.observations).to(rewards.device)
        self._batch = PreparedRollout(rollout, inputs, rewards, self.terminal(rollout))
        return self._batch

    def _agree_on_update(self, rollout: Rollout, returns: tuple[Moments, np.ndarray]) -> None:
        """Synchronise the processes of a distributed run before an update.

        They exchange their return statistics and any errors, and all start the same backend:
        PyTorch or compiled kernels.
        """
        state, processes = self.state, self._processes
        if self._optimizer_sync:
            self._optimizer_sync.follow()
        terminates = bool(self.terminal(rollout).any())
        fault = None
        if not state.rollouts:
            fault = find_fault(self.policy, self.settings, rollout, self._is_pretrained)
        own = returns, terminates, self._selector.obstacle(rollout), fault
        self._returns, terminations, obstacles, faults = map(
            list, zip(*processes.exchange(own), strict=True)
        )
        for fault in filter(None, faults):
            processes.failed_together = True
            raise PPOError(fault)
        self._has_terminated = any(terminations) or self._group in state.terminated_groups
        rollout.is_endless = self._is_endless()
        self._engine = self._selector.for_updating(obstacles)
        self._undo.callback(self._engine.begin_update())
        self._rng = generator(state.seed, RandomStream.MINIBATCHES, processes.rank, state.rollouts)

    def terminal(self, rollout: Rollout) -> Tensor:
        """Return which samples do not bootstrap from the next observation's value.

        Without `update.bootstrap`, that includes truncated samples, unless values are scaled by the
        time left in the episode (`rollout.value_scales`), which then deals with truncation. The
        same holds while successes are paid, or a value that is too high would pay for hovering.
        """
        bootstraps = self.settings.update.bootstrap and not rollout.pays_successes
        ends_at_limit = not bootstraps and rollout.value_scales is None
        return rollout.terminated | rollout.truncated if ends_at_limit else rollout.terminated

    def _is_endless(self) -> bool:
        """Return whether the update optimises the average reward instead of a discounted return.

        The user is told when that changes, since `gamma` then stops or starts to count.
        """
        is_endless = self.settings.update.average_reward and not self._has_terminated
        if is_endless != self._was_endless:
            self._adapter.say(
                "Until an episode terminates, update.average_reward takes the place of gamma."
                if is_endless
                else f"From here on, rewards are discounted by gamma, {self.settings.gamma:g}."
            )
        self._was_endless = is_endless
        return is_endless

    def _discounted_returns(
        self, rollout: Rollout, rewards: np.ndarray
    ) -> tuple[Moments, np.ndarray]:
        """Return the moments of the running discounted returns, and each environment's latest one.

        As in `VecNormalize`, their standard deviation scales the rewards.
        """
        grid, collector_states = rollout.reward_grid, self.state.collector_states
        carried = np.zeros(grid.first.shape[1])
        if collector_states and not grid.first[0].all():
            carried = to_numpy(
                collector_states[self._processes.rank].get(self._returns_key, carried)
            )
        gamma = self.settings.gamma if rollout.durations is None else to_numpy(rollout.discounts)
        returns, latest = grid.discounted_returns(rewards, carried, gamma)
        return moments_of(torch.from_numpy(returns).unsqueeze(1)), latest

    def estimate_advantages(self, batch: PreparedRollout) -> AdvantageEstimates:
        """Return each sample's value, advantage and critic's target, from the current critic.

        An extension, such as a cost constraint, may add to the advantages, but that does not change
        the critic's targets.
        """
        targets = self._engine.estimate_advantages(batch)
        if (shift := batch.rollout.advantage_shift) is not None:
            spread = targets.advantages.std(correction=0)
            shifted = targets.advantages + torch.where(spread > 0, spread, 1) * shift
            targets = targets._replace(advantages=shifted)
        if not self._reports:
            self._first_targets = targets
        return targets._replace(advantages=self.adaptive.normalized(targets.advantages))

    def run_pass(self, batch: PreparedRollout, targets: AdvantageEstimates) -> EpochReport:
        """Run one epoch: shuffle the samples, and take a gradient step on each minibatch.

        The loop over the minibatches is `run_minibatches`, in update/epochs.py.
        """
        minibatches = draw_minibatches(batch.rollout, self.settings, self._rng)
        coefficients = self.adaptive.with_entropy_limited(self._coefficients)
        epoch_data = EpochData(batch, targets, minibatches, coefficients, self.settings)
        self._reports.append(self._engine.run_epoch(epoch_data))
        return self._reports[-1]

    def conclude(self) -> None:
        """Gather the update's metrics into `diagnostics`, and raise if training has diverged."""
        batch, self._batch = self._batch, None
        if batch is None or not self._reports:
            return
        self._selector.check_update()
        self._reports = self._engine.epochs_that_count(self._reports)
        metrics = self._engine.conclude(batch, self._first_targets, self._reports)
        coefficients = self.adaptive.with_entropy_limited(self._coefficients)
        clip_range, ent_coef = coefficients.clip_range, coefficients.ent_coef
        # An engine that calls the user's loss has measured its sum.
        metrics.setdefault(
            "loss",
            metrics[POLICY_LOSS]
            + self.settings.vf_coef * metrics[VALUE_LOSS]
            + ent_coef * metrics[ENTROPY_LOSS],
        )
        if self.settings.update.fit_horizon:
            metrics |= {"gamma": batch.rollout.gamma, "gae_lambda": batch.rollout.gae_lambda}
        for extension in self.extensions:
            metrics |= extension.conclude(self._group)
        metrics["learning_rate"] = float(self._adapter.optimizers[0].param_groups[0]["lr"])
        if math.isfinite(clip_range):
            metrics["clip_range"] = clip_range
        if len(log_std := self.policy.actor.log_std):
            metrics["std"] = float(log_std.detach().exp().mean())
        not_finite = [
            f"train/{name}" for name, value in metrics.items() if not math.isfinite(value)
        ]
        if not_finite or not self._engine.weights_are_finite():
            self._processes.failed_together = True
            raise diverged(
                f"the update after step {self.state.env_steps:,} left "
                f"{not_finite[0] if not_finite else 'a weight'} not finite, and has been undone"
            )
        self.diagnostics = metrics

    def commit(self, per_process: Sequence[RolloutStatistics]) -> None:
        """Update the normalisation statistics and the run's state, once the update has succeeded.

        `per_process` holds what each process measured in its rollout. The statistics change only
        here, so that a rollout is collected and learned from under the same ones.
        """
        policy, collector_states = self.policy, self.state.collector_states
        is_frozen = self.settings.normalize.frozen or policy.is_frozen
        for _, of_features, _, of_sets, _ in per_process:
            for statistics, moments in zip(
                policy.all_statistics, (of_features, *of_sets), strict=True
            ):
                if moments:
                    statistics.absorb(moments, is_frozen)
        learns = any(parameter.requires_grad for parameter in policy.parameters())
        for collector_state, (moments, latest) in zip(
            collector_states, self._returns, strict=False
        ):
            if learns:
                policy.return_statistics.absorb(moments)
            collector_state[self._returns_key] = latest
        if self._horizon and self._returns:
            self._horizon.commit()
        for extension in self.extensions if self.diagnostics else ():
            extension.commit(self._group, per_process)
        if self._reports:
            self.adaptive.commit(self.diagnostics[KL], self._reports[-1].passed_target_kl)
        self._selector.commit()
        if self._has_terminated:
            self.state.terminated_groups = sorted({*self.state.terminated_groups, self._group})
