"""Optimises the return up to an episode's time limit, which is the return that evaluation scores.

Without bootstrapping, a state is worth less the later it is reached, and most observations do not
show the time. So the value is modelled as V(s, t) = a(T - t) critic(s), where T is the time limit
and a(n) is the discounted number of steps in n, relative to that in a whole episode.
"""

from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.values import to_numpy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.durations import set_durations

# Below `_SHORT_EPISODE` steps, the first horizon is shorter than the episode, down to a floor.
_SHORT_EPISODE, _SHORTEST_HORIZON = 75, 8
# The last horizon is this many episodes long, so that the discount hardly changes the objective.
_EPISODES_AHEAD = 10
# The horizon grows between these shares of the budget.
_GROWTH = 0.1, 0.8


def scheduled_discounts(
    settings: Settings, limit: int, sparsity: float, progress: float
) -> tuple[float, float]:
    """Return gamma and GAE's lambda for episodes of `limit` steps, as training progresses.

    `progress` is the share of `total_timesteps` that has been used. A short horizon,
    1 / (1 - gamma), is the quickest to learn from, unless rewards are sparse. Only a long one leads
    to the best return. So the horizon starts short, and grows geometrically.
    """
    own = 1 / max(1 - settings.gamma, 1e-9)
    short = max(limit * (limit / _SHORT_EPISODE + 10 * sparsity**4), _SHORTEST_HORIZON)
    # Far ahead, a critic that has seen few episodes adds only its errors.
    long = min(_EPISODES_AHEAD * limit, settings.total_timesteps / limit / 2)
    first, last = min(own, short), max(own, long)
    horizon = first * (last / first) ** float(np.interp(progress, _GROWTH, (0, 1)))
    return 1 - 1 / horizon, min(settings.gae_lambda, 1 - 4 / short)


def discounted_steps(count: Any, gamma: float) -> Any:
    """Return the discounted sum of a reward of 1 in each of `count` steps."""
    return count if gamma == 1 else (1 - gamma**count) / (1 - gamma)


def value_scale(steps_left: Any, limit: int, gamma: float, plain_gamma: float) -> np.ndarray:
    """Return the factor that discounts the critic's output for the time left in an episode.

    It is the discounted number of steps in `steps_left` under `gamma`, divided by that in a whole
    episode of `limit` steps under `plain_gamma`, which is also the unit of the scaled rewards.
    """
    return np.asarray(discounted_steps(steps_left, gamma) / discounted_steps(limit, plain_gamma))


def value_scale_at(step: int, state: RunState, group: int, settings: Settings) -> float:
    """Return the factor that corrects a trained critic's output for the time left at `step`.

    Less reward remains near an episode's time limit. Without `update.time_aware`, the factor is 1.
    """
    if not (settings.update.time_aware and (found := state.value_horizons.get(group))):
        return 1.0
    limit, gamma, past_limit = found
    scale = value_scale(max(limit - step, 0), int(limit), gamma, settings.gamma)
    return float(past_limit + (1 - past_limit) * scale)


class FiniteHorizon:
    """Infers one policy's episode time limit, and sets each rollout's discounts and value scales.

    It implements `update.fit_horizon` and `update.time_aware`. The limit is not read from a
    `TimeLimit` wrapper, because many environments truncate by themselves, and an agent that takes
    turns acts less often than its environment steps.
    """

    def __init__(
        self, group: int, settings: Settings, state: RunState, processes: ProcessGroup
    ) -> None:
        self._group, self._settings = group, settings
        self._state, self._processes = state, processes
        # The key under which a collector state keeps the lengths of its unfinished episodes.
        self._key = f"ages_{group}"

    def set_discounts(self, rollout: Rollout) -> None:
        """Set the rollout's discounts and `gae_lambda`, adapted if `update.fit_horizon` is on."""
        settings, update = self._settings, self._settings.update
        rollout.gamma, rollout.gae_lambda = settings.gamma, settings.gae_lambda
        rollout.discounts = settings.gamma
        set_durations(rollout, self._group, settings, self._state, self._processes)
        self._ages, self._scaled_by = list[np.ndarray](), list[float]()
        if update.bootstrap or not (update.time_aware or update.fit_horizon):
            return
        self._sample_ages = self._measure(rollout)
        longest, limit = self._lengths
        if limit < longest:
            # Some episode has outlived every truncation, so the limit is not known.
            return
        if update.fit_horizon:
            sparsity = float(np.mean(self._processes.exchange(rollout.sparsity)))
            progress = self._state.env_steps / settings.total_timesteps
            rollout.gamma, rollout.gae_lambda = scheduled_discounts(
                settings, limit, sparsity, progress
            )
            rollout.discounts = rollout.gamma

    def with_successes_paid(self, rollout: Rollout, rewards: np.ndarray) -> np.ndarray:
        """Return the rewards under `update.absorbing_success`. Call it after `set_discounts`.

        A success is paid for its own step and for each that was left, at twice the best reward of
        any step that is no success. So it beats hovering, and nothing changes unless hovering pays.
        """
        if not self._settings.update.absorbing_success or (succeeded := rollout.succeeded) is None:
            return rewards
        rate = 2 * rewards[~succeeded].max(initial=0) if succeeded.any() else 0
        rollout.pays_successes = any(self._processes.exchange(rate > 0))
        if not rate:
            return rewards
        steps_left: Any = self._settings.env_options.episode_cutoff
        if self._ages and (limit := self._lengths[1]) >= self._lengths[0]:
            steps_left = limit - self._sample_ages
        to_come = discounted_steps(steps_left + 1, float(to_numpy(rollout.discounts).mean())) - 1
        return np.where(succeeded, np.maximum(rewards, rate) + rate * to_come, rewards)

    def scale_values(self, rollout: Rollout) -> None:
        """Set `rollout.value_scales`, which shrink V(s) and V(s') as the time limit nears.

        Call it after any exploration bonus has set `rollout.share_past_limit`, the share of a value
        that still counts beyond the time limit.
        """
        if not (self._settings.update.time_aware and self._ages):
            return
        longest, limit = self._lengths
        past_limit = 0.0 if rollout.lacks_finals else rollout.share_past_limit
        scales = np.ones((rollout.n_samples, 2))
        if limit >= longest:
            steps_left = limit - np.column_stack([self._sample_ages - 1, self._sample_ages])
            scales = value_scale(steps_left, limit, rollout.gamma, self._settings.gamma)
            self._scaled_by = [limit, rollout.gamma, past_limit]
        scales[to_numpy(rollout.truncated), 1] = 0
        scales = past_limit + (1 - past_limit) * scales
        rollout.value_scales = torch.from_numpy(scales).to(rollout.log_probs)

    def _measure(self, rollout: Rollout) -> np.ndarray:
        """Return how many steps into its episode each sample is.

        It also updates the lengths of the longest episode and of the longest truncated one, from
        which the time limit is inferred.
        """
        grid, collector_states = rollout.reward_grid, self._state.collector_states
        carried = np.zeros(grid.first.shape[1])
        if collector_states and not grid.first[0].all():
            carried = to_numpy(collector_states[self._processes.rank].get(self._key, carried))
        ages, latest = grid.ages(carried)
        terminated, truncated = to_numpy(rollout.terminated), to_numpy(rollout.truncated)
        goes_on = ~(terminated | truncated)
        own = (ages + goes_on).max(), (ages * truncated).max()
        lengths, self._ages = map(list, zip(*self._processes.exchange((own, latest)), strict=True))
        before = self._state.episode_lengths.get(self._group, (0, 0))
        self._lengths = np.max([before, *lengths], 0).astype(int).tolist()
        return ages

    def commit(self) -> None:
        """Store what a successful update found out about the time limit in the run's state.

        That is the episodes' lengths, and how the critic's values were scaled by the time left.
        """
        if self._ages:
            self._state.episode_lengths[self._group] = self._lengths
            self._state.value_horizons[self._group] = self._scaled_by
            for collector_state, ages in zip(self._state.collector_states, self._ages, strict=True):
                collector_state[self._key] = ages
