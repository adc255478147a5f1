"""Implements the methods of `PPOModule` that save and load its checkpoints."""

import os
from collections.abc import Collection, Mapping
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.checkpoint_folders import run_name_of, saver_state
from ppo_lightning.checkpoint import checks, content, subclasses
from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.checkpoint.file import file_in, read_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.envs.making.recipe import EnvRecipe
from ppo_lightning.envs.making.source import StoredEnv, refuse_options_for_instance
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.policy import Policy
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.options import EnvOptions
from ppo_lightning.settings.references import to_plain
from ppo_lightning.update.preset import stored_values


def add_run(checkpoint: dict[str, Any], module: LightningModule, run: LiveRun) -> None:
    """Add the run's settings, state and spaces to a checkpoint that is about to be saved."""
    checkpoint["hyper_parameters"] = to_plain(dict(module.hparams))
    # After ddp_spawn, the caller's module has never met its Trainer or any optimiser.
    if checkpoint.get("optimizer_states") == []:
        checkpoint["optimizer_states"] = run.optimizer_states
        checkpoint["lr_schedulers"] = run.lr_schedulers
    trainer = private.trainer_of(module)
    section = content.section(run.state, run.spaces, trainer.precision if trainer else "32-true")
    section["frozen"] = [name for name, p in module.named_parameters() if not p.requires_grad]
    section["opponents"] = run.multi_agent.opponent_digests() if run.multi_agent else {}
    checkpoint.setdefault(SECTION, {}).update(section)
    if "loops" in checkpoint:
        private.move_to_epoch_boundary(checkpoint)


def restore_run(
    checkpoint: Mapping[str, Any],
    module: LightningModule,
    run: LiveRun,
    policies: Mapping[str, Policy],
) -> None:
    """Check that a checkpoint suits the module, and restore the run's state from it.

    When a fit resumes, this also logs how the run will differ from the one that was saved.
    """
    checks.require_same_policy(
        checkpoint, policies, run.spaces, run.settings, ["network.learn_std"]
    )
    if run.multi_agent:
        run.multi_agent.require_opponent_digests(checkpoint[SECTION].get("opponents", {}))
    run.restore(checkpoint)
    run.run_id = saver_state(checkpoint).get("run")
    stored = checkpoint["hyper_parameters"]
    for switch, was_on in stored_values(stored, list(content.SWITCHES)).items():
        if attrgetter(switch)(run.settings) and not was_on:
            run.state.given_switches = sorted({*run.state.given_switches, switch})
    module.hparams.update(run.plain_settings())
    run.has_new_rate = module.hparams["learning_rate"] != stored["learning_rate"]
    if run.has_new_rate:
        run.state.held_rates = []
    trainer = private.trainer_of(module)
    if trainer is not None and trainer.state.fn == TrainerFn.FITTING:
        checks.require_resumable(checkpoint)
        for note in checks.resume_notes(checkpoint, run.settings):
            rank_zero_info(note)
        run.state.dropped_rules = []
        if names := _no_longer_frozen(checkpoint, module):
            rank_zero_info(
                f"{len(names)} parameter(s) that the checkpoint had frozen, such as {names[0]}, "
                "will now be trained. To keep them frozen, call requires_grad_(False) before fit."
            )


def freeze_as_stored(checkpoint: Mapping[str, Any], module: LightningModule) -> None:
    """Freeze the parameters that were frozen when the checkpoint was saved.

    This is for a module that is built from the checkpoint. One that the user built stays as it is.
    """
    for name in (names := _no_longer_frozen(checkpoint, module)):
        module.get_parameter(name).requires_grad_(False)
    if names:
        rank_zero_info(f"{len(names)} parameter(s) stay frozen, such as {names[0]}.")


def _no_longer_frozen(checkpoint: Mapping[str, Any], module: LightningModule) -> list[str]:
    """Return the names of the parameters that are frozen in the checkpoint but trainable now."""
    frozen = set(checkpoint[SECTION].get("frozen", ()))
    return [name for name, p in module.named_parameters() if p.requires_grad and name in frozen]


def save_module(module: LightningModule, path: Any) -> None:
    """Save the module as a checkpoint, through its Trainer if it is attached to one."""
    trainer = private.trainer_of(module)
    if trainer and trainer.lightning_module is module:
        trainer.save_checkpoint(path, weights_only=False)
        return
    checkpoint = {
        "state_dict": module.state_dict(),
        "pytorch-lightning_version": version("lightning"),
    }
    module.on_save_checkpoint(checkpoint)
    with replacing(path) as file:
        torch.save(checkpoint, file)


def load_module(
    cls: type[subclasses.Module],
    source: Any,
    map_location: Any,
    allow_import: Collection[str],
    strict: bool | None,
    weights_only: bool | None,
    overrides: Mapping[str, Any],
) -> subclasses.Module:
    """Build a module of class `cls` from a checkpoint. `overrides` replace stored settings."""
    checkpoint = read_checkpoint(source, weights_only is not False)
    arguments = content.stored_arguments(checkpoint, overrides, allow_import)
    if overrides.get("env") is not None:
        # Only those given now. The stored ones were for the environment that this one replaces.
        options = EnvOptions.parse(overrides.get("env_options"))
        refuse_options_for_instance(EnvRecipe(overrides["env"], options, "env"))
    arguments["env"] = StoredEnv(arguments["env"], content.stored_spaces(checkpoint))
    module: Any = subclasses.construct(
        cls, subclasses.accepted_arguments(cls, arguments, overrides), overrides
    )
    module.on_load_checkpoint(checkpoint)
    if isinstance(source, str | os.PathLike):
        module.live_run.name = run_name_of(os.path.split(file_in(source))[0] or ".")
    module.live_run.as_loaded = content.evaluation_under(checkpoint, overrides, allow_import)
    extra = checkpoint["state_dict"].keys() - module.state_dict().keys()
    if extra and strict is not False:
        raise PPOError(
            f"The checkpoint also holds {min(extra)}. Load it with the class that trained it, "
            f"{checkpoint[SECTION]['run']['trained_by']}, or with strict=False."
        )
    module.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
    freeze_as_stored(checkpoint, module)
    return module.to(map_location) if isinstance(map_location, str | torch.device) else module
