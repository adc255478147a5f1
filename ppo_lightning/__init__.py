"""Proximal Policy Optimization for PyTorch Lightning and any Gymnasium environment."""

from ppo_lightning.config import (
    EnvOptions,
    EvaluationOptions,
    NetworkOptions,
    NormalizeOptions,
    UpdateOptions,
)
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule

__all__ = [
    "EnvOptions",
    "EvaluationOptions",
    "NetworkOptions",
    "NormalizeOptions",
    "PPOError",
    "PPOModule",
    "UpdateOptions",
]
