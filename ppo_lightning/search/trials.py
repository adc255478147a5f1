"""Run a study's trials, a seed at a time."""

import concurrent.futures
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import optuna
from optuna.trial import TrialState
from tqdm.auto import tqdm

from ppo_lightning.errors import DivergedError
from ppo_lightning.search.configs import Config
from ppo_lightning.search.runs import score_run
from ppo_lightning.search.study import HEARTBEAT_SECONDS, Study
from ppo_lightning.search.workers import Future, Workers, outcome_of


class _Attempt(NamedTuple):
    trial: optuna.Trial
    changes: dict[str, Any]
    scores: list[float]


def run_trials(
    study: Study, start: Config, count: int, seeds: Sequence[int], pool: Workers, jobs: int
) -> None:
    """Until `count` have finished, here or in the other processes that share the study."""
    running: dict[Future[float], _Attempt] = {}

    def go_on(attempt: _Attempt) -> None:
        config, seed = start.changed(attempt.changes), seeds[len(attempt.scores)]
        running[pool.submit(score_run, config, seed)] = attempt

    done = min(len(study.finished()), count)
    with tqdm(desc="tune", total=count, initial=done, unit="trial", smoothing=0) as bar:
        try:
            while running or len(study.finished()) < count:
                study.recover_lost_trials()
                while len(running) < jobs and study.count_begun() < count:
                    go_on(_Attempt(*study.begin(), []))
                for future in _wait(list(running)):
                    goes_on = _judge(study, running[future], outcome_of(future), len(seeds))
                    attempt = running.pop(future)
                    if goes_on:
                        go_on(attempt)
                for attempt in running.values():
                    study.beat(attempt.trial)
                states = Counter(trial.state for trial in study.finished())
                bar.set_postfix(
                    pruned=states[TrialState.PRUNED], failed=states[TrialState.FAIL], refresh=False
                )
                bar.update(min(states.total(), count) - bar.n)
        finally:
            for attempt in running.values():
                study.give_up(attempt.trial)


def _wait(futures: list[Future[float]]) -> set[Future[float]]:
    """With none, the last trials are another process's, and it waits a moment for those."""
    timeout = HEARTBEAT_SECONDS if futures else 1
    first = concurrent.futures.FIRST_COMPLETED
    return concurrent.futures.wait(futures or [Future()], timeout, first).done


def _judge(study: Study, attempt: _Attempt, outcome: float | Exception, seeds: int) -> bool:
    """Whether the trial goes on to its next seed."""
    trial, changes, scores = attempt
    if isinstance(outcome, Exception):
        # What the starting config cannot do, no other trial is likely to.
        if not changes and not isinstance(outcome, DivergedError):
            raise outcome
        tqdm.write(f"Trial {trial.number} failed. {outcome}")
        study.end(trial, TrialState.FAIL)
        return False
    scores.append(outcome)
    trial.report(mean := statistics.fmean(scores), len(scores))
    if len(scores) == seeds:
        study.end(trial, TrialState.COMPLETE, mean)
    elif changes and trial.should_prune():
        study.end(trial, TrialState.PRUNED)
    else:
        return True
    return False
