"""A rollout's row of metrics, under Stable-Baselines3's keys, and its way to the loggers."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torchmetrics import MeanMetric

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.config import Settings
from ppo_lightning.engines.base import MEASURES
from ppo_lightning.rollout.episodes import Episode
from ppo_lightning.rollout.evaluation import Evaluation

EPISODE_WINDOW = 100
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
}


class EpisodeMetrics:
    """Means over a window of episodes. A key that no episode has is left out, not NaN."""

    def __init__(self, info_keys: Sequence[str]) -> None:
        self._info_keys = info_keys
        # The episodes come already pooled over the processes.
        self._mean = MeanMetric(nan_strategy="disable", sync_on_compute=False).set_dtype(
            torch.float64
        )

    def __call__(self, episodes: list[Episode]) -> dict[str, float]:
        metrics = {}
        for key in sorted({key for episode in episodes for key in episode}):
            values = [
                value for episode in episodes if math.isfinite(value := episode.get(key, math.nan))
            ]
            if values:
                self._mean.reset()
                self._mean.update(torch.tensor(values, dtype=torch.float64))
                name = _EPISODE_KEYS.get(key, key.removeprefix("info/"))
                metrics[f"rollout/{name}"] = float(self._mean.compute())
        for key in self._info_keys if len(episodes) >= _ENOUGH_EPISODES else ():
            if not any(f"info/{key}" in episode for episode in episodes):
                rank_zero_warn(f"env_options.info_keys names {key!r}, which no last info has held.")
        return metrics


def intermittent_keys(settings: Settings) -> set[str]:
    """The keys that a run with these settings logs, but not after every rollout."""
    keys = {
        f"rollout/{name}" for name in (*_EPISODE_KEYS.values(), *settings.env_options.info_keys)
    }
    return keys.union(_EVALUATION_KEYS) if settings.evaluation.every else keys


def update_metrics(
    diagnostics: Mapping[str, float],
    coefficients: Coefficients,
    vf_coef: float,
    log_std: torch.Tensor,
) -> dict[str, float]:
    metrics = {name: diagnostics[name] for name in (*MEASURES, "explained_variance")}
    metrics["loss"] = (
        metrics["policy_gradient_loss"]
        + vf_coef * metrics["value_loss"]
        + coefficients.ent_coef * metrics["entropy_loss"]
    )
    metrics["learning_rate"] = coefficients.learning_rate
    if math.isfinite(coefficients.clip_range):
        metrics["clip_range"] = coefficients.clip_range
    if len(log_std):
        metrics["std"] = float(log_std.detach().exp().mean())
    return {f"train/{name}": value for name, value in metrics.items()}


def evaluation_metrics(evaluation: Evaluation) -> dict[str, float]:
    values = {key: measure(evaluation) for key, measure in _EVALUATION_KEYS.items()}
    return {key: value for key, value in values.items() if value is not None}


def publish(trainer: Trainer, metrics: Mapping[str, float], env_steps: int) -> None:
    """`self.log` would cost a tenth of a fused rollout, and round the step to float32."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=env_steps)
    values = torch.tensor(list(metrics.values()), dtype=torch.float64)
    trainer.callback_metrics.update(zip(metrics, values.unbind(), strict=True))
