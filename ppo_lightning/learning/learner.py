"""One policy's learning, a rollout at a time."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.algorithm.moments import Moments, moments_of, pool
from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.schedules import coefficients_at
from ppo_lightning.algorithm.seeds import Stream, generator, one_seed
from ppo_lightning.config import Settings
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError, diverged
from ppo_lightning.learning.engines.choice import EngineChoice
from ppo_lightning.learning.engines.obstacles import has_own_loss
from ppo_lightning.learning.host import Host
from ppo_lightning.learning.measures import ENTROPY_LOSS, POLICY_LOSS, VALUE_LOSS, PassReport
from ppo_lightning.learning.objective import Batch, Targets, per_sample
from ppo_lightning.learning.optimizers import Membership
from ppo_lightning.learning.rates import LearningRates
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.collector import Summary
from ppo_lightning.rollout.episodes import EPISODE_WINDOW
from ppo_lightning.rollout.minibatches import draw_minibatches
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.rollout.state import RunState


class Learner:
    """For each rollout: `begin_rollout`, `act`, the passes within `updating`, and then `commit`."""

    def __init__(
        self, policy: Policy, settings: Settings, state: RunState, host: Host, processes: Processes
    ) -> None:
        self.policy, self.settings, self.state = policy, settings, state
        self.rates = LearningRates(host, settings.learning_rate, state)
        # The latest update's, by name.
        self.diagnostics: dict[str, float] = {}
        self._host, self._processes = host, processes
        self._engines = EngineChoice(policy, host, processes)
        self._membership = Membership(host.model, policy, settings, host.optimizers, processes)

    def begin_rollout(self) -> None:
        self._coefficients = coefficients_at(self.settings, self.state.env_steps)
        self.rates.begin_rollout(self._coefficients.learning_rate)
        self.diagnostics = {}
        self._reports: list[PassReport] = []
        # From each process: the moments of its discounted returns, and the latest of those.
        self._returns: list[tuple[Moments, np.ndarray]] = []

    def act(self, steps: Steps, noise: np.ndarray) -> Iterator[int]:
        return self._engines.for_acting(self.settings).act(steps, noise)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """If the update fails, diverges or is interrupted, all that it did is undone."""
        place = self.state.seed, Stream.UPDATES, self._processes.rank, self.state.rollouts
        with contextlib.ExitStack() as self._undo:
            if self._host.overrides("rewards") or self._host.overrides("advantages"):
                # They may change a subclass's own networks, of which an engine knows nothing.
                model = self._host.model
                self._undo.callback(model.load_state_dict, copy.deepcopy(model.state_dict()))
            with seeded_globals(one_seed(*place), self.policy.device):
                yield
            self._conclude()
            self._undo.pop_all()

    def prepare(self, rollout: Rollout, rewards: Tensor) -> Batch:
        """The rollout as the networks see it, with the statistics frozen and `rewards` scaled."""
        state, processes = self.state, self._processes
        rollout.present = self.policy.presenter()
        rewards = per_sample("rewards", rewards, rollout.log_probs)
        returns = self._discounted_returns(rollout, to_numpy(rewards))
        self._membership.follow()
        shared = processes.exchange((returns, self._engines.obstacle(self.settings)))
        self._returns = [returns for returns, _ in shared]
        self._engine = self._engines.for_updating(self.settings, [found for _, found in shared])
        self._undo.callback(self._engine.snapshot())
        self._rng = generator(state.seed, Stream.MINIBATCHES, processes.rank, state.rollouts)

        rollout, rewards = self._engine.gather(rollout, rewards)
        moments = functools.reduce(pool, [moments for moments, _ in self._returns])
        terminal = rollout.terminated
        return Batch(
            rollout,
            self.policy.normalize(rollout.observations),
            rewards / self.policy.reward_scale(moments),
            terminal if self.settings.update.bootstrap else terminal | rollout.truncated,
        )

    def _discounted_returns(
        self, rollout: Rollout, rewards: np.ndarray
    ) -> tuple[Moments, np.ndarray]:
        if not np.isfinite(rewards).all():
            raise PPOError(f"rewards() returned {rewards[~np.isfinite(rewards)][0]} for a sample.")
        grid, bookmarks = rollout.reward_grid, self.state.bookmarks
        carried = np.zeros(grid.first.shape[1])
        if not grid.first[0].all():
            carried = to_numpy(bookmarks[self._processes.rank].get("discounted", carried))
        returns, latest = grid.discounted_returns(rewards, carried, self.settings.gamma)
        return moments_of(torch.from_numpy(returns).unsqueeze(1)), latest

    def estimate_advantages(self, batch: Batch) -> Targets:
        """From the critic as it stands."""
        targets = self._engine.estimate_advantages(batch)
        if self._host.overrides("advantages"):
            self._engines.require_unchanged(self.settings)
        if not self._reports:
            self._first_targets = targets
        return targets

    def run_pass(self, batch: Batch, targets: Targets) -> PassReport:
        """Shuffle, and take one step of the optimisers for each minibatch."""
        minibatches = draw_minibatches(batch.rollout, self.settings, self._rng)
        self._reports.append(self._engine.run_pass(batch, targets, minibatches, self._coefficients))
        if has_own_loss(self._host):
            self._engines.require_unchanged(self.settings)
        return self._reports[-1]

    def _conclude(self) -> None:
        found = self._engine.conclude(self._first_targets, self._reports)
        _, clip_range, ent_coef = self._coefficients
        # An engine that calls the user's loss has measured its sum.
        found.setdefault(
            "loss",
            found[POLICY_LOSS]
            + self.settings.vf_coef * found[VALUE_LOSS]
            + ent_coef * found[ENTROPY_LOSS],
        )
        found["learning_rate"] = self.rates.in_use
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

    def commit(self, summaries: Sequence[Summary]) -> None:
        """Count in each process's rollout. Only now do the statistics change."""
        state, policy = self.state, self.policy
        state.bookmarks = [summary.bookmark for summary in summaries]
        for summary in summaries:
            if not self.settings.normalize.frozen:
                policy.observation_statistics.absorb(summary.observation_moments)
            state.env_steps += summary.samples
        for bookmark, (moments, latest) in zip(state.bookmarks, self._returns, strict=False):
            policy.return_statistics.absorb(moments)
            bookmark["discounted"] = latest
        # Each process's latest episodes, so that none crowds the others out of the window.
        share = math.ceil(EPISODE_WINDOW / len(summaries))
        episodes = [episode for summary in summaries for episode in summary.episodes[-share:]]
        state.recent_episodes = (state.recent_episodes + episodes)[-EPISODE_WINDOW:]
        state.rollouts += 1
        state.passes += len(self._reports)
        self._host.step_schedulers()
        self.rates.end_rollout()

    def close(self) -> None:
        self._engines.close()
