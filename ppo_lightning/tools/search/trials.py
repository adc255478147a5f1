"""Runs a study's trials in worker processes, one seed at a time so that poor ones are pruned."""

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
    """A running trial, with its changes to the starting config and its seeds' scores so far."""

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
    """Run Optuna trials until `count` have finished, here or in other processes on the same study.

    `all_have_pools` is whether every trial trains by self-play against earlier policies, in which
    case trials are ranked by their score against a random player.
    """
    running: dict[int, _TrialProgress] = {}

    def submit_next_seed(attempt: _TrialProgress) -> None:
        """Submit the trial's next seed to the workers."""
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
                        submit_next_seed(_TrialProgress(*study.begin(), []))
                if not running and len(study.finished()) < count:
                    # The last trials are another process's.
                    time.sleep(1)
                for number, outcome in pool.wait(HEARTBEAT_SECONDS):
                    # If the starting config fails, the other trials are likely to fail too.
                    if is_fault(outcome) and not running[number].changes:
                        raise outcome
                    attempt = running.pop(number)
                    with _unless_given_up(f"Trial {number} was given up by another process."):
                        if _record_outcome(study, attempt, outcome, len(seeds), all_have_pools):
                            submit_next_seed(attempt)
                for attempt in running.values():
                    with _unless_given_up():
                        study.heartbeat(attempt.trial)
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
    """Ignore the error of updating a trial that another process has ended, and print `notice`.

    A process ends the trials of another that has long been silent, and queues them again.
    """
    try:
        yield
    except optuna.exceptions.UpdateFinishedTrialError:
        if notice:
            tqdm.write(notice)


def _record_outcome(
    study: Study,
    attempt: _TrialProgress,
    outcome: RunScore | Exception,
    seeds: int,
    all_have_pools: bool,
) -> bool:
    """Record one seed's outcome, and return whether the trial goes on to its next seed.

    Otherwise the trial is ended here as complete, pruned or failed.
    """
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
