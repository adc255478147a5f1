"""Applies the learning-rate schedule, except where a scheduler or the user has taken over."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Parameter

from ppo_lightning.algorithm.schedules import base_rate
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Schedule
from ppo_lightning.update.adapter import TrainerAdapter

# The index of an optimiser, and that of one of its parameter groups.
ParamGroupKey = tuple[int, int]


class LearningRates:
    """Sets the learning rate of each optimiser's parameter groups before every rollout.

    Each group follows the `learning_rate` schedule, in proportion to the rate that it was made
    with, unless its optimiser has a scheduler. This object is made before a checkpoint is restored,
    so that a new `learning_rate` replaces the stored one.

    A rate that the user sets during a rollout holds for that rollout. One that is set between two
    would be overwritten before any use, so the schedule leaves that group alone from then on.
    """

    def __init__(self, adapter: TrainerAdapter, schedule: Schedule, state: RunState) -> None:
        self._adapter, self._state, self._base = adapter, state, base_rate(schedule)
        self._initial_rates = {key: float(group["lr"]) for key, group in self._groups()}
        self._scheduled: dict[ParamGroupKey, float] = {}
        self._was_replaced = False
        # Between two rollouts: each group as the last one left it, and its rate then.
        self._after_rollout: dict[ParamGroupKey, tuple[dict[str, Any], float]] = {}
        self.end_rollout()

    def _groups(self) -> Iterator[tuple[ParamGroupKey, dict[str, Any]]]:
        for number, optimizer in enumerate(self._adapter.optimizers):
            for index, group in enumerate(optimizer.param_groups):
                yield (number, index), group

    def notice_changes(self) -> None:
        """Stop scheduling the learning rate of parameter groups whose rate the user has set.

        It looks for changes since the end of the last rollout.
        """
        for key, group in self._groups():
            # `load_state_dict` makes new groups, whose rates the user did not choose.
            same, rate = self._after_rollout.get(key, (None, 0.0))
            if same is group and float(group["lr"]) != rate:
                self._state.held_rates = sorted({*self._state.held_rates, key})
        self._after_rollout = {
            key: (group, float(group["lr"])) for key, group in self._groups() if self._after_rollout
        }

    def begin_rollout(self, rate: float, factors: Mapping[Parameter, float]) -> None:
        """Set the learning rate of each scheduled parameter group from the schedule's `rate`.

        `factors` maps parameters to multipliers of the rate, and a group takes its smallest.
        """
        self.notice_changes()
        self._after_rollout, self._scheduled = {}, {}
        owned = [scheduler.optimizer for scheduler in self._adapter.schedulers]
        for key, group in self._groups():
            initial_rate = self._initial_rates.setdefault(key, float(group["lr"]))
            if self._adapter.optimizers[key[0]] in owned or key in self._state.held_rates:
                continue
            if self._base:
                group["lr"] = rate * (initial_rate / self._base)
            else:
                group["lr"] = initial_rate or rate
            if factors:
                group["lr"] *= min((factors.get(p, 1.0) for p in group["params"]), default=1.0)
            self._scheduled[key] = group["lr"]

    def end_rollout(self) -> None:
        """Record the learning rates after an update, so that a user's later change is noticed.

        Tell the user if the schedule has replaced a rate that they set during a rollout.
        """
        self._after_rollout = {key: (group, float(group["lr"])) for key, group in self._groups()}
        is_replaced = any(
            self._scheduled.get(key, rate) != rate for key, (_, rate) in self._after_rollout.items()
        )
        if self._was_replaced and not is_replaced:
            self._adapter.say(
                "The learning rate follows its schedule again: one that is set during a rollout "
                "holds for that rollout. To keep it, set it in on_train_epoch_end."
            )
        self._was_replaced = is_replaced
