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
from ppo_lightning.search.scores import Score
from ppo_lightning.search.space import Space
from ppo_lightning.settings.references import holds_unsaved

# A process notes that its trials are alive this often, and they count as lost after ten times it.
HEARTBEAT_SECONDS = 15
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 3
# Settings that were lost this often may be what kills their process.
_MOST_LOSSES = 3


def file_storage(path: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path.resolve())).render_as_string()


def file_of(storage: str) -> Path | None:
    with contextlib.suppress(sqlalchemy.exc.ArgumentError, ValueError):
        if (url := sqlalchemy.make_url(storage)).get_backend_name() == "sqlite" and url.database:
            return Path(url.database)
    return None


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
    """It is named after `fingerprint`, so that the scores of another search are never mixed in.

    `start` holds the starting config's value of each setting in the space. `plain` is what
    version 0.1 named it after.
    """

    def __init__(
        self,
        storage: str | None,
        fingerprint: str,
        plain: Any,
        space: Space,
        start: Mapping[str, Any],
    ) -> None:
        self._space, self._start = space, start
        with _opening():
            database = optuna.storages.get_storage(storage)
            self._study = optuna.create_study(
                storage=database,
                study_name=_name_in(database, fingerprint, plain, space),
                direction="maximize",
                load_if_exists=True,
                # Unseeded, or processes that share the study would all try the same.
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=_RANDOM_TRIALS, multivariate=True, group=True
                ),
                pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            )
        self._study.set_user_attr("fingerprint", fingerprint)

    def measure(self, proposed: str) -> str:
        """What every score of the search is. The first proposal stands."""
        if "measure" not in self._study.user_attrs:
            self._study.set_user_attr("measure", proposed)
        return str(self._study.user_attrs["measure"])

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
        if f"lost {trial.number}" in self._study.user_attrs:
            return
        self._study.set_user_attr(f"lost {trial.number}", True)
        # Another process may be ending it at this moment.
        with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
            self._study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        changes, losses = trial.user_attrs.get("changes"), trial.user_attrs.get("losses", 0) + 1
        if changes and losses < _MOST_LOSSES:
            self._study.enqueue_trial(trial.params, {"changes": changes, "losses": losses})

    def retry_faults(self) -> None:
        """A fault ends a trial only for the call that met it."""
        for trial in self.trials(TrialState.FAIL):
            if "fault" in trial.user_attrs:
                self.give_up(trial)

    def recover_lost_trials(self) -> None:
        for trial in self.trials(TrialState.RUNNING):
            began = trial.datetime_start.timestamp() if trial.datetime_start else 0
            seen, host, pid = trial.user_attrs.get("alive", [began, None, None])
            has_died = host == socket.gethostname() and not _is_running(pid)
            if has_died or time.time() - seen > 10 * HEARTBEAT_SECONDS:
                self.give_up(trial)

    def recall(self, key: Any, is_a_game: bool) -> Score | None:
        if (stored := self._study.user_attrs.get(_digest(key))) is None:
            return None
        # As JSON text, since a database's own JSON may have no NaN.
        return Score.from_plain(json.loads(stored) if "{" in stored else float(stored), is_a_game)

    def remember(self, key: Any, score: Score) -> None:
        self._study.set_user_attr(_digest(key), json.dumps(score.to_plain()))


def _name_in(database: Any, fingerprint: str, plain: Any, space: Space) -> str:
    """A study of version 0.1 has no fingerprint yet, and knew an object only by its name."""
    found = {
        one.study_name: one.user_attrs.get("fingerprint") for one in database.get_all_studies()
    }
    for name, stored in found.items():
        if stored == fingerprint:
            return str(name)
    older = older_name(plain, space)
    if older in found and found[older] is None and not holds_unsaved(plain):
        return older
    return f"ppo-lightning-{fingerprint[:12]}"


def older_name(plain: Any, space: Space) -> str:
    return f"ppo-lightning-{_digest([plain, repr(space)])[:12]}"


def older_names(storage: str | None) -> list[str]:
    """Those of the studies that version 0.1 began."""
    with _opening():
        found = optuna.storages.get_storage(storage).get_all_studies()
    return [
        one.study_name
        for one in found
        if not one.study_name.endswith(one.user_attrs.get("fingerprint", "none")[:12])
    ]


@contextlib.contextmanager
def _opening() -> Iterator[None]:
    try:
        yield
    except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
        cause = getattr(error, "orig", None) or error
        raise PPOError(f"The study's storage cannot be opened: {cause}") from error


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=repr).encode()).hexdigest()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
