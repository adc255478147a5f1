"""Adapts Lightning's `WeightAveraging` to a policy that has running statistics and index tables."""

import contextlib
from collections.abc import Iterator, Sequence

import lightning.pytorch.callbacks
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_swa_avg_fn

from ppo_lightning.callbacks import private
from ppo_lightning.policy.normalization import RunningMoments


def averages_weights(callback: Callback) -> bool:
    """Return whether the callback is Lightning's `WeightAveraging`."""
    # Lightning has `WeightAveraging` only since 2.6.
    return isinstance(callback, getattr(lightning.pytorch.callbacks, "WeightAveraging", ()))


class AveragedPolicySync(Callback):
    """Keeps the non-weight state of a `WeightAveraging` callback's averaged policy correct.

    Normalisation statistics, indices and flags are copied, not averaged. This callback must come
    after `averaging`, and before any callback that evaluates or saves.
    """

    def __init__(self, averaging: Callback) -> None:
        self._averaging = averaging

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Wrap the averaging function so that it averages only floating-point tensors."""
        if stage != "fit":
            return
        model = private.averaged_model(self._averaging)
        one, many = model.avg_fn or get_swa_avg_fn(), model.multi_avg_fn

        def average(mean: Tensor, latest: Tensor, count: Tensor) -> Tensor:
            # The mean of an index or of a flag is no index or flag.
            if not mean.is_floating_point():
                return latest
            if many is None:
                return one(mean, latest, count)
            many([mean], [latest], count)
            return mean

        model.avg_fn, model.multi_avg_fn = average, None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Copy the normalisation statistics, already running means, to the averaged policy."""
        copy = private.averaged_model(self._averaging).module
        for name, part in module.named_modules():
            if isinstance(part, RunningMoments):
                copy.get_submodule(name).set_extra_state(part.get_extra_state())

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self.on_train_start(trainer, module)


@contextlib.contextmanager
def averaged_weights(trainer: Trainer, callbacks: Sequence[Callback]) -> Iterator[None]:
    """Swap the averaged weights, if any, into the module for the duration of the block.

    Lightning does the same for validation. An evaluation must score the weights that a checkpoint
    would hold.
    """
    with contextlib.ExitStack() as swapped:
        for callback in callbacks:
            if averages_weights(callback):
                callback.on_validation_epoch_start(trainer, trainer.lightning_module)
                swapped.callback(
                    callback.on_validation_epoch_end, trainer, trainer.lightning_module
                )
        yield
