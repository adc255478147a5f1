"""Checks the arguments of `audit`, so that a mistake shows before any episode is run."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ppo_lightning.envs.spaces.layout import require_same
from ppo_lightning.errors import PPOError
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.options import EvaluationOptions
from ppo_lightning.settings.references import REFERENCE, resolve
from ppo_lightning.settings.rules import KEYWORDS
from ppo_lightning.tools.audit.result import DELAYS, EVALUATION, NOISE, NOMINAL, RANDOM


class AuditPlan(NamedTuple):
    """The environments in which an audit runs, and the functions that it compares the policy with.

    Attributes:
        nominal: Makes the training environment.
        varied: Makes the environment of each row `KEY=VALUE`.
        held_out: Makes the evaluation environment, if that differs from the training one.
        baselines: The user's functions, by name.
    """

    nominal: PolicyEvaluator
    varied: dict[str, PolicyEvaluator]
    held_out: PolicyEvaluator | None
    baselines: dict[str, Callable[[Any], Any]]


def plan_audit(run: LiveRun, vary: Any, baselines: Any) -> AuditPlan:
    """Check `vary` and `baselines`, and make each other environment once to see that it fits."""
    if run.are_rivals and run.multi_agent and not run.multi_agent.fixed:
        raise PPOError(
            "The agents are rivals, so their mean return says nothing. Audit one side: load the "
            f"checkpoint with agents.fixed, such as {{{run.multi_agent.agents[-1]}: random}}."
        )
    varied = {
        f"{key}={value}": PolicyEvaluator(run, EvaluationOptions(kwargs={key: value}))
        for key, values in KEYWORDS.apply("vary", {} if vary is None else vary).items()
        for value in _values_of(key, values)
    }
    functions = {
        str(name): resolve(REFERENCE.apply(f"baselines[{name!r}]", given), "baselines")
        for name, given in KEYWORDS.apply(
            "baselines", {} if baselines is None else baselines
        ).items()
    }
    for name in functions.keys() & {NOMINAL, RANDOM, EVALUATION, NOISE, *DELAYS, *varied}:
        raise PPOError(f"baselines names {name!r}, which is a row of the audit. Rename it.")
    for name, evaluator in varied.items():
        try:
            _require_usable(evaluator)
        except PPOError as error:
            raise PPOError(f"vary asks for {name:.80}, which cannot be run: {error}") from error
    held_out = PolicyEvaluator(run) if _evaluates_elsewhere(run) else None
    if held_out:
        _require_usable(held_out)
    return AuditPlan(PolicyEvaluator(run, EvaluationOptions()), varied, held_out, functions)


def _values_of(key: Any, values: Any) -> list[Any]:
    """Return the values that `vary` lists for one keyword, or raise if they are no list."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not (isinstance(key, str) and is_list and (listed := list(values))):
        raise PPOError(
            "vary must map each keyword of the environment to a list of values, such as "
            f"{{'g': [8, 12]}}, but maps {key!r} to {values!r:.80}."
        )
    return listed


def _evaluates_elsewhere(run: LiveRun) -> bool:
    """Return whether the `evaluation` settings describe another environment than training's."""
    options, kwargs = run.as_loaded or run.settings.evaluation, run.settings.env_options.kwargs
    if options.env is not None and options.env != run.source.env:
        return True
    return any(
        key not in kwargs or not _is_same(one, kwargs[key]) for key, one in options.kwargs.items()
    )


def _is_same(one: Any, other: Any) -> bool:
    """Return whether two keywords' values are known to be equal. Arrays count only if identical."""
    return one is other or (isinstance(one, str | int | float) and (one == other) is True)


def _require_usable(evaluator: PolicyEvaluator) -> None:
    """Make an evaluator's environment once, and raise if that fails or the policy does not fit."""
    run, source = evaluator.run, evaluator.source(in_training=False)
    try:
        require_same(run.spaces, source.probe().spaces, "the environment", run.settings.sets)
    finally:
        source.release()


def check_page_path(out: Any) -> None:
    """Raise unless `out` can name the report's file."""
    if not isinstance(out, str | os.PathLike) or Path(out).suffix.lower() not in (".html", ".htm"):
        raise PPOError(f"out must name an .html file, not {out!r:.80}.")
    if Path(out).is_dir():
        raise PPOError(f"Cannot write {out}: it is a folder. Name a file.")
