"""Raises a clear error for options and changes that a module or a fit could not honour."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch import Tensor

from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.options import GROUPS, Settings
from ppo_lightning.update.adapter import TrainerAdapter

Class = TypeVar("Class", bound=type)
# Lightning calls these only under automatic optimisation.
_NEVER_CALLED = (
    "optimizer_step",
    "optimizer_zero_grad",
    "on_before_zero_grad",
    "configure_gradient_clipping",
)


def check_trainer(trainer: Trainer, settings: Settings) -> None:
    """Raise for Trainer options that PPO cannot use, or a target return without evaluations."""
    if trainer.gradient_clip_val:
        raise PPOError(
            "Set max_grad_norm on PPOModule, in place of the Trainer's gradient_clip_val."
        )
    if trainer.accumulate_grad_batches != 1:
        raise PPOError(
            "Raise batch_size on PPOModule, in place of the Trainer's accumulate_grad_batches."
        )
    if settings.evaluation.target_return is not None and not settings.evaluation.every:
        raise PPOError("evaluation.target_return needs evaluations: set evaluation.every as well.")


def check_start(trainer: Trainer, run: LiveRun, adapter: TrainerAdapter) -> None:
    """Raise if the Trainer, the module's class or its settings do not suit this run."""
    if trainer.global_step and not run.state.env_steps:
        raise PPOError(
            "This Trainer has fitted another run, whose checkpoints and logs this one would "
            "overwrite. Make a new Trainer for each run."
        )
    if (run.settings.batch_size or math.inf) < trainer.world_size:
        raise PPOError(
            f"batch_size counts samples over all {trainer.world_size} processes, so it must be "
            f"at least that, not {run.settings.batch_size}."
        )
    if run.multi_agent and not run.state.rollouts:
        run.multi_agent.require_known_sets(run.settings.sets)
    if groups := run.unassigned_groups:
        raise PPOError(
            f"The simulator has the observation groups {', '.join(groups)}, and their names do not "
            "tell which ones a deployed policy can see. List those in network.actor_keys. The "
            "critic sees all."
        )
    for method in filter(adapter.overrides, _NEVER_CALLED):
        raise PPOError(
            f"{method} would never be called, since PPOModule optimises manually. Move its work to "
            "on_before_optimizer_step, on_after_backward or configure_optimizers."
        )
    cls, trained_by = type(trainer.lightning_module), run.state.trained_by
    if trained_by and trained_by not in (base.__name__ for base in cls.__mro__):
        raise PPOError(
            f"{trained_by} has trained this run so far, and {cls.__name__} would go on without its "
            f"methods. Resume with {trained_by} or a subclass of it. To start a new run from its "
            "weights, use init_from."
        )
    _check_hyperparameters(trainer.lightning_module.hparams, run.settings)


def check_changes(module: Any, policies: Mapping[str, Policy]) -> None:
    """Raise if the user has replaced one of `policies`, or edited `hparams`, during a fit."""
    if module.group_policies != policies:
        raise PPOError(
            "module.policy cannot be replaced during a fit. Copy the weights into it instead: "
            "module.policy.load_state_dict(other.state_dict())."
        )
    _check_hyperparameters(module.hparams, module.settings)


def _check_hyperparameters(hparams: Mapping[str, object], settings: Settings) -> None:
    """Raise if a number in `hparams` differs from its setting, since editing it has no effect."""
    for name in vars(settings).keys() & hparams.keys():
        # `hparams` holds the seed that was drawn, and names in place of classes and functions.
        is_number = name != "seed" and isinstance(hparams[name], int | float)
        if is_number and hparams[name] != getattr(settings, name):
            raise _no_effect_error(f"hparams.{name}", name)


def check_children(children: Mapping[str, object]) -> None:
    """Raise if the user has assigned a network to `module.actor` or `module.critic`.

    `nn.Module` registers such a network as a child without calling the property of that name.
    """
    for name in {"actor", "critic"} & children.keys():
        raise PPOError(f"Give your own {name} as PPOModule(..., network={{'{name}': module}}).")


def with_fixed_settings(cls: Class) -> Class:
    """Decorate a class so that assigning a new value to a setting, such as `module.gamma`, raises.

    Such an assignment would have no effect on training. Only top-level settings are guarded, not
    nested ones such as those of `network`.
    """
    for field in fields(Settings):
        if field.name not in GROUPS:
            setattr(cls, field.name, _FixedSetting(field.name))
    return cls


class _FixedSetting:
    """A descriptor that raises if a module's attribute is set to contradict its setting.

    In every other way, it acts as an ordinary attribute.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: object, owner: type | None = None) -> Any:
        if module is None:
            return self
        if self._name not in vars(module):
            raise AttributeError(self._name)
        return vars(module)[self._name]

    def __set__(self, module: Any, value: object) -> None:
        # A subclass may assign the attribute before the module has settings.
        if hasattr(module, "live_run") and self._contradicts(module.settings, value):
            raise _no_effect_error(f"module.{self._name}", self._name)
        vars(module)[self._name] = value

    def __delete__(self, module: object) -> None:
        del vars(module)[self._name]

    def _contradicts(self, settings: Settings, value: object) -> bool:
        """Return whether assigning `value` to a module's attribute looks like changing a setting.

        The setting is the hyperparameter of the same name, such as `gamma`. A tensor, or a
        non-number that the setting would reject, is taken for an attribute of the user's own.
        """
        if isinstance(value, Tensor):
            return False
        try:
            value = getattr(settings.changed({self._name: value}), self._name)
        except PPOError:
            if not isinstance(value, int | float):
                # It is no value for that setting, so the attribute is the user's own.
                return False
        return bool(value != getattr(settings, self._name))


def _no_effect_error(attribute: str, name: str) -> PPOError:
    """Return the error for an assignment to a setting, which would have no effect."""
    return PPOError(
        f"Nothing reads {attribute}. Pass {name} when you make or load the module, or give an "
        "attribute of your own another name."
    )
