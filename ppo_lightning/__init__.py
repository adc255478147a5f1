"""Proximal Policy Optimization for PyTorch Lightning and any Gymnasium environment."""

import importlib
from typing import TYPE_CHECKING, Any

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import (
    AgentOptions,
    EnvOptions,
    EvaluationOptions,
    ExplorationOptions,
    NetworkOptions,
    NormalizeOptions,
    SetOptions,
    UpdateOptions,
)

if TYPE_CHECKING:
    from ppo_lightning.module import PPOModule
    from ppo_lightning.policy.outputs import Outputs
    from ppo_lightning.rollout.evaluation import Evaluation
    from ppo_lightning.rollout.rollout import Rollout
    from ppo_lightning.tools.checking import Check, check
    from ppo_lightning.tools.comparing import compare
    from ppo_lightning.tools.tuning import tune
    from ppo_lightning.update.extension import Extension, ExtensionContext
    from ppo_lightning.update.objective import Minibatch

__all__ = [
    "AgentOptions",
    "Check",
    "EnvOptions",
    "Evaluation",
    "EvaluationOptions",
    "ExplorationOptions",
    "Extension",
    "ExtensionContext",
    "Minibatch",
    "NetworkOptions",
    "NormalizeOptions",
    "Outputs",
    "PPOError",
    "PPOModule",
    "Rollout",
    "SetOptions",
    "UpdateOptions",
    "check",
    "compare",
    "tune",
]


_HOMES = {"tune": "tools.tuning", "compare": "tools.comparing"}
_HOMES |= dict.fromkeys(["check", "Check"], "tools.checking")


def __getattr__(name: str) -> Any:
    """What needs PyTorch waits until it is used, which an environment's subprocess never does."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'module')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
