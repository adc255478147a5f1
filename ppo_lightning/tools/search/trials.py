"""Run a study's trials, a seed at a time."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import optuna
from optuna.trial import TrialState
from tqdm.auto import tqdm

from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.runs import score_run
from ppo_lightning.tools.search.scores import RunScore, measure_of
from ppo_lightning.tools.search.study import HEARTBEAT_SECONDS, Study
from ppo_lightning.tools.search.workers import JobPool, is_fault


class _TrialProgress(NamedTuple):
    trial: optuna.Trial
    changes: dict[str, Any]
    scores: list[float]


def run_trials(
    study: Study,
    start: RunConfig,
    count: int,
    seeds: Sequence[int],
    pool: JobPool,
    jobs: int,
    all_have_pools: bool,
) -> None:
    """Until `count` have finished, here or in the other processes that share the study."""
    running: dict[int, _TrialProgress] = {}

    def go_on(attempt: _TrialProgress) -> None:
        config, seed = start.changed(attempt.changes), seeds[len(attempt.scores)]
        running[number := attempt.trial.number] = attempt
        pool.submit(number, f"Trial {number}", score_run, config, seed)

    study.retry_faults()
    done = min(len(study.finished()), count)
    with tqdm(desc="tune", total=count, initial=done, unit="trial", smoothing=0) as bar:
        try:
            while running or len(study.finished()) < count:
                study.recover_lost_trials()
                while len(running) < jobs and study.count_begun() < count:
                    with _unless_given_up():
                        go_on(_TrialProgress(*study.begin(), []))
                if not running and len(study.finished()) < count:
                    # The last trials are another process's.
                    time.sleep(1)
                for number, outcome in pool.wait(HEARTBEAT_SECONDS):
                    # What the starting config cannot do, no other trial is likely to.
                    if is_fault(outcome) and not running[number].changes:
                        raise outcome
                    attempt = running.pop(number)
                    with _unless_given_up(f"Trial {number} was given up by another process."):
                        if _judge(study, attempt, outcome, len(seeds), all_have_pools):
                            go_on(attempt)
                for attempt in running.values():
                    with _unless_given_up():
                        study.beat(attempt.trial)
                states = Counter(trial.state for trial in study.finished())
                bar.set_postfix(
                    pruned=states[TrialState.PRUNED], failed=states[TrialState.FAIL], refresh=False
                )
                bar.update(min(states.total(), count) - bar.n)
        finally:
            for attempt in running.values():
                study.give_up(attempt.trial)


@contextlib.contextmanager
def _unless_given_up(notice: str | None = None) -> Iterator[None]:
    """A peer ends the trials of a process that has long been silent, and queues them again."""
    try:
        yield
    except optuna.exceptions.UpdateFinishedTrialError:
        if notice:
            tqdm.write(notice)


def _judge(
    study: Study,
    attempt: _TrialProgress,
    outcome: RunScore | Exception,
    seeds: int,
    all_have_pools: bool,
) -> bool:
    """Whether the trial goes on to its next seed."""
    trial, changes, scores = attempt
    if isinstance(outcome, Exception):
        if is_fault(outcome):
            trial.set_user_attr("fault", repr(outcome))
        study.end(trial, TrialState.FAIL)
        return False
    scores.append(outcome.ranking(study.measure(measure_of([outcome], all_have_pools))))
    trial.report(mean := statistics.fmean(scores), len(scores))
    if len(scores) == seeds:
        study.end(trial, TrialState.COMPLETE, mean)
    elif changes and trial.should_prune():
        study.end(trial, TrialState.PRUNED)
    else:
        return True
    return False
