"""The trials of a search, in Optuna's database, which several processes may share."""

import contextlib
import hashlib
import json
import os
import socket
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
import psutil
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from ppo_lightning.errors import PPOError
from ppo_lightning.search.space import Space

# A process notes that its trials are alive this often, and they count as lost after ten times it.
HEARTBEAT_SECONDS = 15
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 3


def file_storage(path: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path.resolve())).render_as_string()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Optuna reports every trial, and calls the options that we use experimental."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Study:
    """It is named after `identity`, so that the scores of another search are never mixed in.

    `start` holds the starting config's value of each setting in the space.
    """

    def __init__(
        self, storage: str | None, identity: Any, space: Space, start: Mapping[str, Any]
    ) -> None:
        self.name = f"ppo-lightning-{_digest([identity, repr(space)])[:12]}"
        self._space, self._start = space, start
        try:
            self._study = optuna.create_study(
                storage=storage,
                study_name=self.name,
                direction="maximize",
                load_if_exists=True,
                # Unseeded, or processes that share the study would all try the same.
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=_RANDOM_TRIALS, multivariate=True, group=True
                ),
                pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            )
        except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
            cause = getattr(error, "orig", None) or error
            raise PPOError(f"The study's storage cannot be opened: {cause}") from error

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Without those that were lost with their process."""
        marks = self._study.user_attrs
        found = self._study.get_trials(deepcopy=False, states=states)
        return [trial for trial in found if f"lost {trial.number}" not in marks]

    def finished(self) -> list[FrozenTrial]:
        return self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def count_begun(self) -> int:
        return len(self.finished()) + len(self.trials(TrialState.RUNNING))

    def best(self, count: int) -> list[dict[str, Any]]:
        """The changes to the starting config that scored highest."""
        ranked = sorted(self.trials(TrialState.COMPLETE), key=lambda trial: -(trial.value or 0))
        unique = {json.dumps(t.user_attrs["changes"]): t.user_attrs["changes"] for t in ranked}
        return [changes for changes in unique.values() if changes][:count]

    def begin(self) -> tuple[optuna.Trial, dict[str, Any]]:
        """A trial, and its changes to the starting config. The first has none."""
        if not any(trial.user_attrs.get("changes") == {} for trial in self.trials(*TrialState)):
            inside = {name: d.parameter_for(self._start[name]) for name, d in self._space.items()}
            known = {name: value for name, value in inside.items() if value is not None}
            self._study.enqueue_trial(known, {"changes": {}, "known": list(known)})
        trial = self._study.ask()
        self.beat(trial)
        names = trial.user_attrs.get("known", self._space)
        drawn = {name: self._space[name].draw(trial, name) for name in names}
        if "changes" not in trial.user_attrs:
            trial.set_user_attr("changes", drawn)
        return trial, trial.user_attrs["changes"]

    def beat(self, trial: optuna.Trial) -> None:
        trial.set_user_attr("alive", [time.time(), socket.gethostname(), os.getpid()])

    def end(self, trial: optuna.Trial, state: TrialState, score: float | None = None) -> None:
        self._study.tell(trial, score, state, skip_if_finished=True)

    def give_up(self, trial: optuna.Trial | FrozenTrial) -> None:
        """It does not count, and is tried again."""
        self._study.set_user_attr(f"lost {trial.number}", True)
        self._study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        if changes := trial.user_attrs.get("changes"):
            self._study.enqueue_trial(trial.params, {"changes": changes})

    def recover_lost_trials(self) -> None:
        for trial in self.trials(TrialState.RUNNING):
            began = trial.datetime_start.timestamp() if trial.datetime_start else 0
            seen, host, pid = trial.user_attrs.get("alive", [began, None, None])
            has_died = host == socket.gethostname() and not _is_running(pid)
            if has_died or time.time() - seen > 10 * HEARTBEAT_SECONDS:
                self.give_up(trial)

    def recall(self, key: Any) -> float | None:
        stored = self._study.user_attrs.get(_digest(key))
        return None if stored is None else float(stored)

    def remember(self, key: Any, score: float) -> None:
        self._study.set_user_attr(_digest(key), repr(score))


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
