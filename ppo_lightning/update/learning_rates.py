"""Who sets each learning rate: the schedule, a scheduler or the user."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Parameter

from ppo_lightning.algorithm.schedules import base_rate
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Schedule
from ppo_lightning.update.adapter import TrainerAdapter

# An optimiser's number, and that of one of its parameter groups.
Place = tuple[int, int]


class LearningRates:
    """Each parameter group follows the schedule, in proportion to the rate that it was made with.

    It is made before a checkpoint is restored, so that a new `learning_rate` beats the stored one.
    A rate that the user sets during a rollout holds for that rollout. One that is set between two
    would be overwritten before any use, so the schedule leaves that group alone from then on.
    """

    def __init__(self, adapter: TrainerAdapter, schedule: Schedule, state: RunState) -> None:
        self._adapter, self._state, self._base = adapter, state, base_rate(schedule)
        self._made_with = {place: float(group["lr"]) for place, group in self._groups()}
        self._scheduled: dict[Place, float] = {}
        self._was_replaced = False
        # Between two rollouts: each group as the last one left it, and its rate then.
        self._left: dict[Place, tuple[dict[str, Any], float]] = {}
        self.end_rollout()

    def _groups(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        for number, optimizer in enumerate(self._adapter.optimizers):
            for index, group in enumerate(optimizer.param_groups):
                yield (number, index), group

    def notice_changes(self) -> None:
        for place, group in self._groups():
            # `load_state_dict` makes new groups, whose rates are no wish of the user's.
            same, rate = self._left.get(place, (None, 0.0))
            if same is group and float(group["lr"]) != rate:
                self._state.held_rates = sorted({*self._state.held_rates, place})
        self._left = {
            place: (group, float(group["lr"])) for place, group in self._groups() if self._left
        }

    def begin_rollout(self, rate: float, factors: Mapping[Parameter, float]) -> None:
        """A group's rate is lowered by the least of its parameters' `factors`."""
        self.notice_changes()
        self._left, self._scheduled = {}, {}
        owned = [scheduler.optimizer for scheduler in self._adapter.schedulers]
        for place, group in self._groups():
            made_with = self._made_with.setdefault(place, float(group["lr"]))
            if self._adapter.optimizers[place[0]] in owned or place in self._state.held_rates:
                continue
            if self._base:
                group["lr"] = rate * (made_with / self._base)
            else:
                group["lr"] = made_with or rate
            if factors:
                group["lr"] *= min((factors.get(p, 1.0) for p in group["params"]), default=1.0)
            self._scheduled[place] = group["lr"]

    def end_rollout(self) -> None:
        self._left = {place: (group, float(group["lr"])) for place, group in self._groups()}
        is_replaced = any(
            self._scheduled.get(place, rate) != rate for place, (_, rate) in self._left.items()
        )
        if self._was_replaced and not is_replaced:
            self._adapter.say(
                "The learning rate follows its schedule again: one that is set during a rollout "
                "holds for that rollout. To keep it, set it in on_train_epoch_end."
            )
        self._was_replaced = is_replaced
