"""Chooses the checkpoint that a fit or a test starts from. This happens before any hook runs."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.averaging import averages_weights
from ppo_lightning.callbacks.checkpoint_folders import RunPosition, last_of_closest_run
from ppo_lightning.callbacks.jobs import ClusterJob
from ppo_lightning.callbacks.saving import RunCheckpoints
from ppo_lightning.callbacks.weights_and_biases import WandbExtras
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.state import RunState
from ppo_lightning.run.live import INFERRED_FROM_SPACES
from ppo_lightning.settings.references import to_plain


def choose_for_fit(
    trainer: Trainer,
    module: Any,
    state: RunState,
    job: ClusterJob,
    saver: RunCheckpoints | None,
    wandb: WandbExtras | None,
) -> None:
    """Arrange which checkpoint the fit resumes from, and tell the checkpoint and W&B callbacks.

    A restarted cluster job's checkpoint comes first, and then Lightning's choice. A checkpoint that
    the user did not ask for is resumed only if its settings match the module's.
    """

    def choose(given: Any, lightning_choice: Callable[[], Any]) -> Any:
        job.look_up(trainer, module, given)
        path = job.checkpoint or lightning_choice()
        # With an `OnExceptionCheckpoint`, Lightning takes None for "last".
        if path and not job.checkpoint and given in (None, "last"):
            path = _closest_last(path, module, state)
        checkpoint = peek_checkpoint(path)
        if (
            checkpoint
            and not (given or job.checkpoint)
            and not _has_same_settings(checkpoint, module)
        ):
            path = checkpoint = None
        if checkpoint:
            _require_averaging(checkpoint, trainer)
        if saver:
            start = RunPosition.of(checkpoint) if path else _position_of(state)
            saver.start_from(start, path and str(path), job.folders.get("checkpoints"))
        if wandb and checkpoint:
            wandb.follow(checkpoint, path)
        return path

    private.choose_checkpoint(trainer, choose)


def choose_for_test(trainer: Trainer, module: Any, state: RunState) -> None:
    """Arrange which checkpoint `trainer.test` loads, if any."""

    def choose(given: Any, lightning_choice: Callable[[], Any]) -> Any:
        # A bare `trainer.test()` loads the best checkpoint, and without evaluations there is none.
        if not (given or getattr(trainer.checkpoint_callback, "best_model_path", None)):
            return None
        path = lightning_choice()
        return _closest_last(path, module, state) if path and given == "last" else path

    private.choose_checkpoint(trainer, choose)


def _require_averaging(checkpoint: dict[str, Any], trainer: Trainer) -> None:
    """Refuse to resume a run that averaged its weights without the callback that did so."""
    is_averaged = any(map(averages_weights, private.callbacks_of(trainer)))
    if "averaging_state" in checkpoint and not is_averaged:
        raise PPOError(
            "This run averages its weights. Without that callback, it would train on from the "
            "average and lose its own weights. Give the Trainer the callback again: with the "
            "command, add the run's --config config.yaml. To start from the average, use init_from."
        )


def _has_same_settings(checkpoint: dict[str, Any], module: Any) -> bool:
    """Return whether a checkpoint's settings match the module's, as if one script made both.

    `total_timesteps` may differ, and so may the seed if the user gave none.
    """
    own, stored = to_plain(dict(module.hparams)), checkpoint["hyper_parameters"]
    free = {"total_timesteps", *(["seed"] if module.settings.seed is None else [])}
    for group, key in (name.split(".") for name in INFERRED_FROM_SPACES):
        if own[group][key] is None:
            own[group][key] = stored[group][key]
    return all(stored.get(name) == own[name] for name in own.keys() - free)


def _closest_last(found: str, module: LightningModule, state: RunState) -> str:
    """Return the `last.ckpt` that best matches the module, when several runs share a folder.

    `found` is the checkpoint that Lightning chose in that folder.
    """
    return last_of_closest_run(found, to_plain(dict(module.hparams)), _position_of(state))


def _position_of(state: RunState) -> RunPosition | None:
    """Return the position of a module's run, or None if the module has never been fitted."""
    return RunPosition(state.seed, state.env_steps, state.seconds) if state.trained_by else None
