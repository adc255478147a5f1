"""One policy's learning, a rollout at a time."""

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
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError, diverged
from ppo_lightning.policy.policy import Policy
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
from ppo_lightning.update.extension import Extension
from ppo_lightning.update.first_rollout import find_fault, is_pretrained
from ppo_lightning.update.horizon import FiniteHorizon
from ppo_lightning.update.objective import AdvantageEstimates, PreparedRollout, per_sample
from ppo_lightning.update.optimizers import OptimizerSync


class Learner:
    """That of the run's group `number`. Its `LearnerGroup` calls all but the steps of `training_step`.

    The arithmetic is an engine's: engines/autograd.py, or engines/fused.py.
    """

    def __init__(
        self,
        policy: Policy,
        number: int,
        settings: Settings,
        state: RunState,
        adapter: TrainerAdapter,
        processes: ProcessGroup,
        is_auxiliary: bool = False,
    ) -> None:
        """An auxiliary learner takes the horizon that the policy's own has given each rollout."""
        self.policy, self.state, self._adapter, self._processes = policy, state, adapter, processes
        self.settings = settings
        # The latest update's, by name.
        self.diagnostics: dict[str, float] = {}
        self._engines = engine_selector(policy, number, settings, state, adapter, processes)
        # Where a bookmark keeps the discounted returns of the episodes in progress.
        self._key = f"discounted_{number}" if number else "discounted"
        self._number, self._was_endless = number, False
        self.adaptive = AdaptiveSettings(policy, number, settings, state, processes)
        self._horizon = None if is_auxiliary else FiniteHorizon(number, settings, state, processes)
        self.extensions: Sequence[Extension] = ()
        self._is_pretrained = False

    def begin_rollout(self, coefficients: ScheduledValues) -> None:
        self._coefficients, self.diagnostics = self.adaptive.begin_rollout(coefficients), {}
        self._reports: list[EpochReport] = []
        self._batch: PreparedRollout | None = None
        self._has_terminated = False
        # From each process: the moments of its discounted returns, and the latest of those.
        self._returns: list[tuple[Moments, np.ndarray]] = []

    def act(self, steps: RolloutBuffer, noise: np.ndarray) -> AbstractContextManager[ActionChooser]:
        self._is_pretrained = not self.state.rollouts and is_pretrained(self.policy, self.settings)
        return self._engines.for_acting().act(steps, noise)

    def begin_update(
        self, undo: contextlib.ExitStack, optimizer_sync: OptimizerSync | None
    ) -> None:
        self._undo, self._optimizer_sync = undo, optimizer_sync

    @property
    def passes(self) -> int:
        return len(self._reports)

    def prepare(self, rollout: Rollout, rewards: Tensor) -> PreparedRollout:
        """The rollout as the networks see it, with the statistics frozen and `rewards` scaled."""
        rollout.present = self.policy.presenter()
        exact = rollout.reward_grid.exact(
            to_numpy(per_sample("rewards", rewards, rollout.log_probs))
        )
        if not np.isfinite(exact).all():
            raise PPOError(f"rewards() returned {exact[~np.isfinite(exact)][0]} for a sample.")
        self.adaptive.listen_to(rollout, exact)
        if self._horizon:
            self._horizon.set_discounts(rollout)
        self._agree_on_update(rollout, self._discounted_returns(rollout, exact))

        moments = functools.reduce(pool, [moments for moments, _ in self._returns])
        # Before they become float32, in which a tiny reward and its scale would both be 0.
        self.reward_scale = self.policy.reward_scale(moments)
        scaled = exact / self.reward_scale
        for extension in self.extensions:
            bonus = extension.bonus(self._number, rollout, scaled, self.reward_scale)
            if bonus is not None:
                scaled = scaled + bonus
        if self._horizon:
            self._horizon.scale_values(rollout)
        offered = [one.shift(self._number, rollout, self._undo) for one in self.extensions]
        if shifts := [shift for shift in offered if shift is not None]:
            rollout.advantage_shift = functools.reduce(torch.add, shifts)
        rewards = torch.from_numpy(scaled).to(rollout.log_probs)
        rollout, rewards = self._engine.gather(rollout, rewards)
        inputs = self.policy.normalize(rollout.observations).to(rewards.device)
        self._batch = PreparedRollout(rollout, inputs, rewards, self.terminal(rollout))
        return self._batch

    def _agree_on_update(self, rollout: Rollout, returns: tuple[Moments, np.ndarray]) -> None:
        """The processes share their returns and faults, and start the same engine."""
        state, processes = self.state, self._processes
        if self._optimizer_sync:
            self._optimizer_sync.follow()
        terminates = bool(self.terminal(rollout).any())
        fault = None
        if not state.rollouts:
            fault = find_fault(self.policy, self.settings, rollout, self._is_pretrained)
        own = returns, terminates, self._engines.obstacle(rollout), fault
        self._returns, terminations, obstacles, faults = map(
            list, zip(*processes.exchange(own), strict=True)
        )
        for fault in filter(None, faults):
            processes.failed_together = True
            raise PPOError(fault)
        self._has_terminated = any(terminations) or self._number in state.terminated_groups
        rollout.is_endless = self._is_endless()
        self._engine = self._engines.for_updating(obstacles)
        self._undo.callback(self._engine.begin_update())
        self._rng = generator(state.seed, RandomStream.MINIBATCHES, processes.rank, state.rollouts)

    def terminal(self, rollout: Rollout) -> Tensor:
        """Return which samples have no next value. `value_scales` hold that of a truncation."""
        ends_at_limit = not self.settings.update.bootstrap and rollout.value_scales is None
        return rollout.terminated | rollout.truncated if ends_at_limit else rollout.terminated

    def _is_endless(self) -> bool:
        """It says when that changes, since `gamma` then stops or starts to count."""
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
        grid, collector_states = rollout.reward_grid, self.state.collector_states
        carried = np.zeros(grid.first.shape[1])
        if collector_states and not grid.first[0].all():
            carried = to_numpy(collector_states[self._processes.rank].get(self._key, carried))
        returns, latest = grid.discounted_returns(rewards, carried, self.settings.gamma)
        return moments_of(torch.from_numpy(returns).unsqueeze(1)), latest

    def estimate_advantages(self, batch: PreparedRollout) -> AdvantageEstimates:
        """From the critic as it stands."""
        targets = self._engine.estimate_advantages(batch)
        if (shift := batch.rollout.advantage_shift) is not None:
            spread = targets.advantages.std(correction=0)
            shifted = targets.advantages + torch.where(spread > 0, spread, 1) * shift
            targets = targets._replace(advantages=shifted)
        if not self._reports:
            self._first_targets = targets
        return targets

    def run_pass(self, batch: PreparedRollout, targets: AdvantageEstimates) -> EpochReport:
        """Shuffle, and take a gradient step on each minibatch: see `passes.run_minibatches`."""
        minibatches = draw_minibatches(batch.rollout, self.settings, self._rng)
        epoch_data = EpochData(batch, targets, minibatches, self._coefficients, self.settings)
        self._reports.append(self._engine.run_epoch(epoch_data))
        return self._reports[-1]

    def conclude(self) -> None:
        batch, self._batch = self._batch, None
        if batch is None or not self._reports:
            return
        self._engines.check_update()
        found = self._engine.conclude(batch, self._first_targets, self._reports)
        clip_range, ent_coef = self._coefficients.clip_range, self._coefficients.ent_coef
        # An engine that calls the user's loss has measured its sum.
        found.setdefault(
            "loss",
            found[POLICY_LOSS]
            + self.settings.vf_coef * found[VALUE_LOSS]
            + ent_coef * found[ENTROPY_LOSS],
        )
        if self.settings.update.fit_horizon:
            found |= {"gamma": batch.rollout.gamma, "gae_lambda": batch.rollout.gae_lambda}
        for extension in self.extensions:
            found |= extension.conclude(self._number)
        found["learning_rate"] = float(self._adapter.optimizers[0].param_groups[0]["lr"])
        if math.isfinite(clip_range):
            found["clip_range"] = clip_range
        if len(log_std := self.policy.actor.log_std):
            found["std"] = float(log_std.detach().exp().mean())
        broken = [f"train/{name}" for name, value in found.items() if not math.isfinite(value)]
        if broken or not self._engine.weights_are_finite():
            self._processes.failed_together = True
            raise diverged(
                f"the update after step {self.state.env_steps:,} left "
                f"{broken[0] if broken else 'a weight'} not finite, and has been undone"
            )
        self.diagnostics = found

    def commit(self, seen: Sequence[RolloutStatistics]) -> None:
        """Only now do the statistics change, by what each process has `seen`."""
        policy, collector_states = self.policy, self.state.collector_states
        is_frozen = self.settings.normalize.frozen or policy.is_frozen
        for _, own, _, of_sets, _ in seen:
            for statistics, moments in zip(policy.all_statistics, (own, *of_sets), strict=True):
                if moments:
                    statistics.absorb(moments, is_frozen)
        learns = any(parameter.requires_grad for parameter in policy.parameters())
        for collector_state, (moments, latest) in zip(
            collector_states, self._returns, strict=False
        ):
            if learns:
                policy.return_statistics.absorb(moments)
            collector_state[self._key] = latest
        if self._horizon and self._returns:
            self._horizon.commit()
        for extension in self.extensions if self.diagnostics else ():
            extension.commit(self._number, seen)
        if self._reports:
            self.adaptive.commit(self.diagnostics[KL], self._reports[-1].passed_target_kl)
        self._engines.commit()
        if self._has_terminated:
            self.state.terminated_groups = sorted({*self.state.terminated_groups, self._number})
