"""Keeps a small policy on the CPU, where it trains faster than on a GPU."""

import contextlib
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.callbacks import private
from ppo_lightning.run.live import LiveRun
from ppo_lightning.update.engine_selector import is_faster_on_the_cpu


def prefers_the_cpu(module: Any, run: LiveRun) -> bool:
    """Return whether the module's policies are small, and no simulator is on an accelerator."""
    beside = run.source.simulator_device
    is_small = all(map(is_faster_on_the_cpu, module.group_policies.values()))
    return is_small and (beside is None or beside.type == "cpu")


class SmallPolicyOnCpu(Callback):
    """Moves a single-device Trainer from its accelerator to the CPU, for a small policy's fit.

    A Trainer takes any GPU that it finds, and keeps no record of whether it was asked to. So this
    is left to `engine="auto"`, and any setting that is meant for a GPU keeps the Trainer's choice.
    """

    def __init__(self, trainer: Trainer, module: Any, run: LiveRun) -> None:
        self._undo, strategy, settings = contextlib.ExitStack(), trainer.strategy, run.settings
        if type(strategy) is not SingleDeviceStrategy or strategy.root_device.type == "cpu":
            return
        is_plain = type(trainer.precision_plugin) is Precision and not settings.update.compile
        is_open = is_plain and settings.engine != "torch" and not run.is_device_chosen
        if is_open and prefers_the_cpu(module, run):
            rank_zero_info(
                "Training on the CPU, because the policy is too small to gain from "
                f'{strategy.root_device}. To train there, set engine="torch".'
            )
            self._undo.enter_context(private.on_the_cpu(strategy))

    def teardown(self, *_: object, **__: object) -> None:
        self._undo.close()

    on_exception = teardown
