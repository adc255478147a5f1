"""A rollout's row of metrics, under Stable-Baselines3's keys, and its way to the loggers."""

import math
import statistics
from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torchmetrics import MeanMetric

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.engines.base import MEASURES
from ppo_lightning.rollout.episodes import Episode
from ppo_lightning.rollout.evaluation import Evaluation

EPISODE_WINDOW = 100
_EPISODE_KEYS = {
    "return": "ep_rew_mean",
    "length": "ep_len_mean",
    "info/is_success": "success_rate",
}


class EpisodeMetrics:
    """Means over a window of episodes. A key that no episode has is left out, not NaN."""

    def __init__(self) -> None:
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
        return metrics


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
    metrics = {
        "eval/mean_reward": evaluation.mean_return,
        "eval/std_reward": statistics.pstdev(evaluation.returns),
        "eval/mean_ep_length": statistics.fmean(evaluation.lengths),
    }
    if evaluation.success_rate is not None:
        metrics["eval/success_rate"] = evaluation.success_rate
    return metrics


def publish(trainer: Trainer, metrics: Mapping[str, float], env_steps: int) -> None:
    """`self.log` would cost a tenth of a fused rollout, and round the step to float32."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=env_steps)
    values = torch.tensor(list(metrics.values()), dtype=torch.float64)
    trainer.callback_metrics.update(zip(metrics, values.unbind(), strict=True))
