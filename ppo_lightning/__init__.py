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
    from ppo_lightning.tools.audit.auditing import audit
    from ppo_lightning.tools.audit.result import Audit
    from ppo_lightning.tools.checking import Check, check
    from ppo_lightning.tools.comparing import compare
    from ppo_lightning.tools.tuning import tune
    from ppo_lightning.update.extension import Extension, ExtensionContext
    from ppo_lightning.update.objective import Minibatch

__all__ = [
    "AgentOptions",
    "Audit",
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
    "audit",
    "check",
    "compare",
    "tune",
]


# Where each lazily imported name is found, if not in `module`.
_MODULE_OF = {"tune": "tools.tuning", "compare": "tools.comparing"}
_MODULE_OF |= dict.fromkeys(["check", "Check"], "tools.checking")
_MODULE_OF |= {"audit": "tools.audit.auditing", "Audit": "tools.audit.result"}


def __getattr__(name: str) -> Any:
    """Import a public name that needs PyTorch on its first use.

    An environment's subprocess uses none of them, and so never has to import PyTorch.
    """
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF.get(name, 'module')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
