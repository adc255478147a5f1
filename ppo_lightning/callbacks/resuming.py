"""The checkpoint that a fit or a test starts from, which is chosen before every hook."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.averaging import averages_weights
from ppo_lightning.callbacks.checkpoint_folders import RunPosition, last_of_closest_run
from ppo_lightning.callbacks.jobs import ClusterJob
from ppo_lightning.callbacks.saving import RunCheckpoints
from ppo_lightning.callbacks.weights_and_biases import WandbExtras
from ppo_lightning.checkpoint.file import plain_parts_of
from ppo_lightning.errors import PPOError
from ppo_lightning.rollout.state import RunState
from ppo_lightning.run.live import FROM_THE_SPACES
from ppo_lightning.settings.references import to_plain


def choose_for_fit(
    trainer: Trainer,
    module: Any,
    state: RunState,
    job: ClusterJob,
    saver: RunCheckpoints | None,
    wandb: WandbExtras | None,
) -> None:
    def choose(given: Any, lightnings: Callable[[], Any]) -> Any:
        job.look_up(trainer, module, given)
        path = job.checkpoint or lightnings()
        # With an `OnExceptionCheckpoint`, Lightning takes None for "last".
        if path and not job.checkpoint and given in (None, "last"):
            path = _closest_last(path, module, state)
        checkpoint = plain_parts_of(path)
        if checkpoint and not (given or job.checkpoint) and not _is_like(checkpoint, module):
            path = checkpoint = None
        if checkpoint:
            _require_averaging(checkpoint, trainer)
        if saver:
            start = RunPosition.of(checkpoint) if path else _moment_of(state)
            saver.start_from(start, path and str(path), job.folders.get("checkpoints"))
        if wandb and checkpoint:
            wandb.follow(checkpoint, path)
        return path

    private.choose_checkpoint(trainer, choose)


def choose_for_test(trainer: Trainer, module: Any, state: RunState) -> None:
    def choose(given: Any, lightnings: Callable[[], Any]) -> Any:
        # A bare `trainer.test()` loads the best checkpoint, and without evaluations there is none.
        if not (given or getattr(trainer.checkpoint_callback, "best_model_path", None)):
            return None
        path = lightnings()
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


def _is_like(checkpoint: dict[str, Any], module: Any) -> bool:
    """Whether the program that made `module` may have written it. A budget may have grown."""
    own, stored = to_plain(dict(module.hparams)), checkpoint["hyper_parameters"]
    free = {"total_timesteps", *(["seed"] if module.settings.seed is None else [])}
    for group, key in (name.split(".") for name in FROM_THE_SPACES):
        if own[group][key] is None:
            own[group][key] = stored[group][key]
    return all(stored.get(name) == own[name] for name in own.keys() - free)


def _closest_last(found: str, module: LightningModule, state: RunState) -> str:
    return last_of_closest_run(found, to_plain(dict(module.hparams)), _moment_of(state))


def _moment_of(state: RunState) -> RunPosition | None:
    """None for a module that has never been fitted."""
    return RunPosition(state.seed, state.env_steps, state.seconds) if state.trained_by else None
