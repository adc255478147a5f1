"""Builds each rollout's row of metrics, under Stable-Baselines3's keys, and logs it."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.logs import flush, warn_on_failure
from ppo_lightning.envs.values import COST, RETURN_OF, Episode
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.run.live import LiveRun

# A Trainer cannot tell this default from the user's choice. At it, a short run would log nothing.
_LIGHTNINGS_LOG_INTERVAL = 50
_FLUSH_SECONDS = 2
_ENOUGH_EPISODES = 20
_EPISODE_KEYS = {
    "return": "ep_rew_mean",
    "length": "ep_len_mean",
    "info/is_success": "success_rate",
}
_EVALUATION_KEYS: dict[str, Callable[[Evaluation], float | None]] = {
    "eval/mean_reward": lambda evaluation: evaluation.mean_return,
    "eval/std_reward": lambda evaluation: statistics.pstdev(evaluation.returns),
    "eval/mean_ep_length": lambda evaluation: statistics.fmean(evaluation.lengths),
    "eval/success_rate": lambda evaluation: evaluation.success_rate,
    "eval/action_rate": lambda evaluation: evaluation.action_rate,
    "eval/against_random": lambda evaluation: evaluation.against_random,
    "eval/against_pool": lambda evaluation: evaluation.against_pool,
}


class ExplicitLogInterval(int):
    """Marks a `log_every_n_steps` as set by the user, even if it equals Lightning's default."""


class MetricsLogger(Callback):
    """Builds a row of metrics after each rollout, and sends it to the Trainer's loggers.

    The loggers get every `log_every_n_steps`th row, and the last. At Lightning's default interval,
    they get every row.
    """

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._given_interval: int | None = None
        self._unlogged: dict[str, float] = {}

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning would warn that an epoch is shorter than the interval.
        self._given_interval = private.swap_log_interval(trainer, 1)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        state = self._run.state
        self._started = self._flushed = time.perf_counter()
        self._steps_before, self._seconds_before = state.env_steps, state.seconds

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        """Decide whether this rollout is logged, and set the step at which it is."""
        state, given = self._run.state, self._given_interval
        is_default = given == _LIGHTNINGS_LOG_INTERVAL and not isinstance(
            given, ExplicitLogInterval
        )
        every = 1 if is_default else given
        # What the user logs through Lightning follows the same axis and the same interval.
        private.set_logging_step(trainer, env_steps := state.env_steps + self._run.incoming_steps)
        is_last = env_steps >= self._run.settings.total_timesteps
        self._is_due = bool(every and (is_last or (state.rollouts + 1) % every == 0))
        private.swap_log_interval(trainer, int(self._is_due))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        """Build and publish the rollout's `rollout/`, `env/`, `train/` and `time/` metrics."""
        run, state = self._run, self._run.state
        seconds = time.perf_counter() - self._started
        state.seconds = self._seconds_before + seconds
        run.row = row = episode_metrics(state.recent_episodes, run.settings.env_options.info_keys)
        if run.settings.env_options.max_restarts:
            row["rollout/restarts"] = state.restarts
        row |= {f"env/{name}": value for name, value in run.env_logs.items()}
        row |= {f"train/{name}": value for name, value in run.diagnostics.items()}
        row |= {
            "train/n_updates": state.passes,
            "time/fps": (state.env_steps - self._steps_before) / seconds,
            "time/iterations": state.rollouts,
            "time/time_elapsed": state.seconds,
            "time/total_timesteps": state.env_steps,
        }
        self._unlogged = {} if self._is_due else dict(row)
        publish(trainer, row, state.env_steps, to_loggers=self._is_due)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if time.perf_counter() - self._flushed > _FLUSH_SECONDS:
            self._flushed = time.perf_counter()
            flush(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._unlogged:
            publish(trainer, self._unlogged, self._run.state.env_steps)

    def teardown(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._given_interval is not None:
            private.swap_log_interval(trainer, self._given_interval)
        self._given_interval = None

    on_exception = teardown


def episode_metrics(episodes: Sequence[Episode], info_keys: Sequence[str]) -> dict[str, float]:
    """Return the `rollout/` metrics, which are means over a window of episodes.

    A key that no episode has is left out, rather than logged as NaN.
    """
    metrics, keys = {}, set[str]().union(*episodes)
    # A constraint's sum comes last, so it overrides a final info's value under the same key.
    for key in sorted(keys, key=lambda key: (key.startswith(COST), key)):
        found = [episode[key] for episode in episodes if key in episode]
        if values := list(filter(math.isfinite, found)):
            name = _EPISODE_KEYS.get(key, key.removeprefix("info/").removeprefix(COST))
            metrics[f"rollout/{name}"] = statistics.fmean(values)
    for key in info_keys if len(episodes) >= _ENOUGH_EPISODES else ():
        if f"info/{key}" not in keys:
            rank_zero_warn(
                f"env_options.info_keys names {key!r}, which no episode's final info has held."
            )
    return metrics


def intermittent_keys(run: LiveRun) -> set[str]:
    """Return the metric keys that the run may log, but not after every rollout."""
    settings, multi_agent = run.settings, run.multi_agent
    names = [*settings.step_keys]
    names += [RETURN_OF + agent for agent in multi_agent.agents] if multi_agent else []
    keys = {f"rollout/{name}" for name in (*_EPISODE_KEYS.values(), "against_pool", *names)}
    if settings.evaluation.every or run.is_scored_unasked:
        keys.update(_EVALUATION_KEYS, (f"eval/{name}" for name in names))
    return keys


def evaluation_metrics(evaluation: Evaluation) -> dict[str, float]:
    """Return an evaluation's results as `eval/` metrics."""
    values = {key: measure(evaluation) for key, measure in _EVALUATION_KEYS.items()}
    own = (
        evaluation.info
        | evaluation.costs
        | {f"{RETURN_OF}{agent}": r for agent, r in evaluation.by_agent.items()}
    )
    values = {f"eval/{name}": value for name, value in own.items()} | values
    return {key: value for key, value in values.items() if value is not None}


def score_in(row: Mapping[str, float]) -> float | None:
    """Return the score by which policies are ranked from a row of metrics, or None if it has none.

    It is `eval/against_random`, the return against a random opponent, if the row has that, and
    otherwise `eval/mean_reward`.
    """
    return row.get("eval/against_random", row.get("eval/mean_reward"))


def publish(
    trainer: Trainer, metrics: Mapping[str, float], env_steps: int, to_loggers: bool = True
) -> None:
    """Put metrics in `trainer.callback_metrics` and, if `to_loggers`, log them at `env_steps`.

    This avoids `self.log`, which would round the step to float32, and take a tenth as long as a
    whole rollout with the compiled Numba kernels.
    """
    for logger in trainer.loggers if to_loggers else ():
        with warn_on_failure(logger):
            logger.log_metrics(dict(metrics), step=env_steps)
    values = torch.tensor(list(metrics.values()), dtype=torch.float64)
    trainer.callback_metrics.update(zip(metrics, values.unbind(), strict=True))
