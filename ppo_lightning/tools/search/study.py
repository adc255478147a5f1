"""Keeps the trials of a search in Optuna's database, which several processes may share."""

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

from ppo_lightning.checkpoint.migrations import parse_study_score
from ppo_lightning.errors import PPOError
from ppo_lightning.tools.search.scores import RunScore
from ppo_lightning.tools.search.space import Space

PREFIX = "ppo-lightning-"
# How often a process marks its trials as alive. After ten missed heartbeats, they count as lost.
HEARTBEAT_SECONDS = 15
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 3
# Settings that were lost this often may be what kills their process.
_MOST_LOSSES = 3


def file_storage(path: Path) -> str:
    """Return the Optuna storage URL of an SQLite database at `path`."""
    return sqlalchemy.URL.create("sqlite", database=str(path.resolve())).render_as_string()


def file_of(storage: str) -> Path | None:
    """Return the file behind an SQLite storage URL, or None for any other storage."""
    with contextlib.suppress(sqlalchemy.exc.ArgumentError, ValueError):
        if (url := sqlalchemy.make_url(storage)).get_backend_name() == "sqlite" and url.database:
            return Path(url.database)
    return None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence Optuna's report of every trial, and its warnings about experimental options."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Study:
    """Wraps an Optuna study, adding heartbeats, retries of lost trials and stored scores.

    The study `name` is created if the storage has none. `start` holds the starting config's value
    of each setting in the space.
    """

    def __init__(
        self, storage: str | None, name: str, space: Space, start: Mapping[str, Any]
    ) -> None:
        self._space, self._start = space, start
        with _opening():
            self._study = optuna.create_study(
                storage=storage,
                study_name=name,
                direction="maximize",
                load_if_exists=True,
                # Unseeded, or processes that share the study would all try the same settings.
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=_RANDOM_TRIALS, multivariate=True, group=True
                ),
                pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            )

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Store each entry as a user attribute of the study."""
        for key, value in attributes.items():
            self._study.set_user_attr(key, value)

    def measure(self, proposed: str) -> str:
        """Return the name of the metric that ranks this search's trials, such as `mean_return`.

        The first call stores `proposed` in the study, so that all trials are ranked alike.
        """
        if "measure" not in self._study.user_attrs:
            self._study.set_user_attr("measure", proposed)
        return str(self._study.user_attrs["measure"])

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Return the Optuna trials in the given states, without those that were abandoned.

        A trial is abandoned when its process is lost, or in order to retry it after an error.
        """
        marks = self._study.user_attrs
        found = self._study.get_trials(deepcopy=False, states=states)
        return [trial for trial in found if f"lost {trial.number}" not in marks]

    def finished(self) -> list[FrozenTrial]:
        """Return the trials that completed, were pruned or failed."""
        return self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def count_begun(self) -> int:
        """Return the number of finished and running trials."""
        return len(self.finished()) + len(self.trials(TrialState.RUNNING))

    def best(self, count: int) -> list[dict[str, Any]]:
        """Return the changes to the starting config of up to `count` best, distinct trials.

        The starting config itself is left out.
        """
        ranked = sorted(self.trials(TrialState.COMPLETE), key=lambda trial: -(trial.value or 0))
        unique = {json.dumps(t.user_attrs["changes"]): t.user_attrs["changes"] for t in ranked}
        return [changes for changes in unique.values() if changes][:count]

    def begin(self) -> tuple[optuna.Trial, dict[str, Any]]:
        """Start a trial, and return it with its changes to the starting config.

        The first trial is the starting config, and has no changes.
        """
        if not any(trial.user_attrs.get("changes") == {} for trial in self.trials(*TrialState)):
            known = parameters_for(self._space, self._start)
            self._study.enqueue_trial(known, {"changes": {}, "known": list(known)})
        trial = self._study.ask()
        self.heartbeat(trial)
        names = trial.user_attrs.get("known", self._space)
        drawn = {name: self._space[name].draw(trial, name) for name in names}
        if "changes" not in trial.user_attrs:
            trial.set_user_attr("changes", drawn)
        return trial, trial.user_attrs["changes"]

    def heartbeat(self, trial: optuna.Trial) -> None:
        """Record that the trial is still running, with the time, the host and the process id."""
        trial.set_user_attr("alive", [time.time(), socket.gethostname(), os.getpid()])

    def end(self, trial: optuna.Trial, state: TrialState, score: float | None = None) -> None:
        """Finish the trial with this state and score, unless it has already finished."""
        self._study.tell(trial, score, state, skip_if_finished=True)

    def give_up(self, trial: optuna.Trial | FrozenTrial) -> None:
        """Abandon an Optuna trial, as when its process died, and queue its hyperparameters again.

        The trial no longer counts. Hyperparameters whose trials have been abandoned `_MOST_LOSSES`
        times are not queued again.
        """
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
        """Queue again the trials that failed with an error other than divergence.

        Such an error ends a trial only for the call of `tune` that met it.
        """
        for trial in self.trials(TrialState.FAIL):
            if "fault" in trial.user_attrs:
                self.give_up(trial)

    def recover_lost_trials(self) -> None:
        """Give up the running trials whose process has died or has stopped sending heartbeats."""
        for trial in self.trials(TrialState.RUNNING):
            began = trial.datetime_start.timestamp() if trial.datetime_start else 0
            seen, host, pid = trial.user_attrs.get("alive", [began, None, None])
            has_died = host == socket.gethostname() and not _is_running(pid)
            if has_died or time.time() - seen > 10 * HEARTBEAT_SECONDS:
                self.give_up(trial)

    def stored_score(self, key: Any, has_several_agents: bool) -> RunScore | None:
        """Return a run's evaluation score that the Optuna study holds under `key`.

        Return None if there is no usable one, so that the run must be trained and scored.
        """
        if (stored := self._study.user_attrs.get(self._key(key))) is None:
            return None
        return RunScore.from_plain(parse_study_score(stored), has_several_agents)

    def store_score(self, key: Any, score: RunScore) -> None:
        """Store a run's score in the study under `key`."""
        # As JSON text, since a database's own JSON may have no NaN.
        self._study.set_user_attr(self._key(key), json.dumps(score.to_plain()))

    def _key(self, key: list[Any]) -> str:
        """Return the name of the Optuna user attribute that stores a run's score: a hash of `key`.

        A study from an earlier version that did not record its config is marked "rescored". It gets
        other names, so that its old scores, which may be of another config, are not reused.
        """
        return digest([*key, "rescored"] if "rescored" in self._study.user_attrs else key)


def studies_in(storage: str | None) -> list[optuna.Study]:
    """Return this library's studies in the storage, the latest first."""
    with _opening():
        database = optuna.storages.get_storage(storage)
        names = [name for name in optuna.get_all_study_names(database) if name.startswith(PREFIX)]
        return [optuna.load_study(study_name=name, storage=database) for name in reversed(names)]


def parameters_for(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the hyperparameter `values` that lie in the search space into Optuna parameters."""
    inside = {name: space[name].parameter_for(value) for name, value in values.items()}
    return {name: parameter for name, parameter in inside.items() if parameter is not None}


def distributions_of(space: Space) -> dict[str, Any]:
    """Return the Optuna distribution of each setting in the search space."""
    trial = optuna.create_study().ask()
    for name, dimension in space.items():
        dimension.draw(trial, name)
    return trial.distributions


@contextlib.contextmanager
def _opening() -> Iterator[None]:
    """Turn a database error or a missing driver into a `PPOError` about the study's storage."""
    try:
        yield
    except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
        cause = getattr(error, "orig", None) or error
        raise PPOError(f"The study's storage cannot be opened: {cause}") from error


def digest(key: Any) -> str:
    """Return the SHA-256 of a value's JSON, as hexadecimal text."""
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=repr).encode()).hexdigest()


def _is_running(pid: int) -> bool:
    """Return whether a process with this id exists on this machine, and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
