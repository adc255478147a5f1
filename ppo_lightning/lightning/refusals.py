"""What a fit cannot honour, and so says at once."""

import math
from collections.abc import Mapping
from operator import attrgetter

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from ppo_lightning.config import Settings
from ppo_lightning.errors import PPOError
from ppo_lightning.learning.host import Host
from ppo_lightning.lightning.status import Fitted, Status
from ppo_lightning.policy.policy import Policy

# Lightning calls these only under automatic optimisation.
_NEVER_CALLED = (
    "optimizer_step",
    "optimizer_zero_grad",
    "on_before_zero_grad",
    "configure_gradient_clipping",
)
_FIXED_DURING_A_FIT = (
    *("seed", "n_envs", "n_steps", "init_from", "env_options", "network", "agents", "preset"),
    *("normalize.observations", "normalize.rewards"),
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
        rank_zero_warn(
            f"{method} is never called, since PPOModule optimises manually. Use "
            "on_before_optimizer_step, on_after_backward or configure_optimizers."
        )
    _check_hyperparameters(trainer.lightning_module.hparams, status.settings)


def check_changes(
    module: Fitted,
    hparams: Mapping[str, object],
    policies: Mapping[str, Policy],
    settings: Settings,
) -> None:
    """During a fit that has gone on so far with `policies` and `settings`."""
    if module.group_policies != policies:
        raise PPOError(
            "module.policy cannot be replaced during a fit. Copy the weights into it instead: "
            "module.policy.load_state_dict(other.state_dict())."
        )
    for name in _FIXED_DURING_A_FIT if module.settings is not settings else ():
        if attrgetter(name)(module.settings) != attrgetter(name)(settings):
            raise PPOError(f"{name} cannot change during a fit.")
    _check_hyperparameters(hparams, settings)


def _check_hyperparameters(hparams: Mapping[str, object], settings: Settings) -> None:
    for name, value in hparams.items():
        # The seed there is the one that was drawn.
        if name != "seed":
            check_assignment(settings, name, value, "hparams.")


def check_assignment(settings: Settings | None, name: str, value: object, prefix: str = "") -> None:
    if name in ("actor", "critic") and not prefix:
        raise PPOError(f"Give your own {name} as PPOModule(..., network={{'{name}': module}}).")
    is_setting = settings is not None and name in vars(settings)
    if is_setting and isinstance(value, int | float) and value != getattr(settings, name):
        rank_zero_warn(
            f"Assigning {prefix}{name} changes nothing: pass it when you make or load the module."
        )
