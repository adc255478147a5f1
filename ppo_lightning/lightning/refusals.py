"""What a fit cannot honour, and so says at once."""

import math
from collections.abc import Mapping

from lightning.pytorch import Trainer
from torch import Tensor, nn

from ppo_lightning.errors import PPOError
from ppo_lightning.learning.host import Host
from ppo_lightning.lightning.status import Fitted, Status
from ppo_lightning.policy.policy import Policy
from ppo_lightning.settings.options import GROUPS, Settings

# Lightning calls these only under automatic optimisation.
_NEVER_CALLED = (
    "optimizer_step",
    "optimizer_zero_grad",
    "on_before_zero_grad",
    "configure_gradient_clipping",
)


def check_trainer(trainer: Trainer, settings: Settings) -> None:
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


def check_start(trainer: Trainer, status: Status, host: Host) -> None:
    if trainer.global_step and not status.state.env_steps:
        raise PPOError(
            "This Trainer has fitted another run, whose checkpoints and logs this one would "
            "overwrite. Make a new Trainer for each run."
        )
    if (status.settings.batch_size or math.inf) < trainer.world_size:
        raise PPOError(
            f"batch_size counts samples over all {trainer.world_size} processes, so it must be "
            f"at least that, not {status.settings.batch_size}."
        )
    for method in filter(host.overrides, _NEVER_CALLED):
        raise PPOError(
            f"{method} would never be called, since PPOModule optimises manually. Move its work to "
            "on_before_optimizer_step, on_after_backward or configure_optimizers."
        )
    cls, trained_by = type(trainer.lightning_module), status.state.trained_by
    if trained_by and trained_by not in (base.__name__ for base in cls.__mro__):
        raise PPOError(
            f"{trained_by} has trained this run so far, and {cls.__name__} would go on without its "
            f"methods. Resume with {trained_by} or a subclass of it. To start a new run from its "
            "weights, use init_from."
        )
    _check_hyperparameters(trainer.lightning_module.hparams, status.settings)


def check_changes(
    module: Fitted, hparams: Mapping[str, object], policies: Mapping[str, Policy]
) -> None:
    """During a fit that has gone on so far with `policies`."""
    if module.group_policies != policies:
        raise PPOError(
            "module.policy cannot be replaced during a fit. Copy the weights into it instead: "
            "module.policy.load_state_dict(other.state_dict())."
        )
    _check_hyperparameters(hparams, module.settings)


def _check_hyperparameters(hparams: Mapping[str, object], settings: Settings) -> None:
    for name in vars(settings).keys() & hparams.keys():
        # The seed there is the one that was drawn, and code is there by its name.
        is_number = name != "seed" and isinstance(hparams[name], int | float)
        if is_number and hparams[name] != getattr(settings, name):
            raise _unread(f"hparams.{name}", name)


def check_assignment(settings: Settings | None, name: str, value: object) -> None:
    if name in ("actor", "critic"):
        raise PPOError(f"Give your own {name} as PPOModule(..., network={{'{name}': module}}).")
    if name == "settings":
        raise PPOError("Settings are fixed once the module is made. Load it with other ones.")
    if settings is None or name not in vars(settings) or name in GROUPS:
        return
    if isinstance(value, nn.Module | Tensor):
        return
    try:
        wanted = getattr(settings.changed({name: value}), name)
    except PPOError:
        if not isinstance(value, int | float):
            # It is no value for that setting, so the attribute is the user's own.
            return
        wanted = value
    if wanted != getattr(settings, name):
        raise _unread(f"module.{name}", name)


def _unread(attribute: str, name: str) -> PPOError:
    return PPOError(
        f"Nothing reads {attribute}. Pass {name} when you make or load the module, or give an "
        "attribute of your own another name."
    )
