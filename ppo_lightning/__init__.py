"""Proximal Policy Optimization for PyTorch Lightning and any Gymnasium environment."""

from ppo_lightning.config import (
    EnvOptions,
    EvaluationOptions,
    NetworkOptions,
    NormalizeOptions,
    UpdateOptions,
)
from ppo_lightning.errors import PPOError
from ppo_lightning.learning.objective import Minibatch
from ppo_lightning.module import PPOModule
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.rollout.record import Rollout

__all__ = [
    "EnvOptions",
    "EvaluationOptions",
    "Minibatch",
    "NetworkOptions",
    "NormalizeOptions",
    "Outputs",
    "PPOError",
    "PPOModule",
    "Rollout",
    "UpdateOptions",
]
