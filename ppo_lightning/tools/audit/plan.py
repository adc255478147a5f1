"""Checks the arguments of `audit`, so that a mistake shows before any episode is run."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ppo_lightning.checkpoint.atomic import local_path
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
        evaluators: What makes the environment of each row that has its own: `nominal`, each
            `KEY=VALUE`, and `evaluation` if that differs from the training one.
        baselines: The user's functions, by name.
    """

    evaluators: dict[str, PolicyEvaluator]
    baselines: dict[str, Callable[[Any], Any]]

    @property
    def varied(self) -> list[str]:
        """The names of the rows `KEY=VALUE`."""
        return [name for name in self.evaluators if name not in (NOMINAL, EVALUATION)]

    @property
    def disturbed(self) -> list[str]:
        """The names of the rows with delay or noise, except any that `vary` has taken."""
        return [name for name in (*DELAYS, NOISE) if name not in self.evaluators]


def plan_audit(run: LiveRun, vary: Any, baselines: Any) -> AuditPlan:
    """Check `vary` and `baselines`, and make each other environment once to see that it fits."""
    if run.are_rivals and run.multi_agent and not run.multi_agent.fixed:
        raise PPOError(
            "The agents are rivals, so their mean return says nothing. Audit one side: load the "
            f"checkpoint with agents.fixed, such as {{{run.multi_agent.agents[-1]}: random}}."
        )
    others = {
        name: PolicyEvaluator(run, EvaluationOptions(kwargs=kwargs))
        for name, kwargs in _variations(vary).items()
    }
    if _evaluates_elsewhere(run):
        others[EVALUATION] = PolicyEvaluator(run)
    functions = _functions(baselines)
    for name in functions.keys() & {NOMINAL, RANDOM, EVALUATION, NOISE, *DELAYS, *others}:
        raise PPOError(f"baselines names {name!r}, which is a row of the audit. Rename it.")
    for name, evaluator in others.items():
        with naming_errors(f"Making the environment for the row {name:.80}"):
            _require_usable(evaluator)
    return AuditPlan({NOMINAL: PolicyEvaluator(run, EvaluationOptions()), **others}, functions)


@contextlib.contextmanager
def naming_errors(doing: str) -> Iterator[None]:
    """Say in any error from the block what the audit was `doing`."""
    try:
        yield
    except PPOError as error:
        raise PPOError(f"{doing} failed: {error}") from error
    except Exception as error:
        error.add_note(f"{doing} failed.")
        raise


def _variations(vary: Any) -> dict[str, dict[str, Any]]:
    """Return the environment's keywords for each row `KEY=VALUE` that `vary` asks for."""
    variations = {}
    for key, given in KEYWORDS.apply("vary", {} if vary is None else vary).items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        if not (isinstance(key, str) and is_list and (values := list(given))):
            raise PPOError(
                "vary must map each keyword of the environment to a list of values, such as "
                f"{{'g': [8, 12]}}, but maps {key!r} to {given!r:.80}."
            )
        for place, value in enumerate(values):
            # A table of data is no name, and NumPy abbreviates different ones to the same text.
            is_data = "\n" in str(value) or " ... " in str(value)
            name = f"{key}=#{place}" if is_data else f"{key}={value}"
            if name in variations:
                raise PPOError(f"vary lists {name:.80} twice.")
            variations[name] = {key: value}
    return variations


def _functions(baselines: Any) -> dict[str, Callable[[Any], Any]]:
    """Return the baselines by name, with any that is given as a path imported."""
    functions = {}
    for name, given in KEYWORDS.apply("baselines", {} if baselines is None else baselines).items():
        setting = f"baselines[{name!r}]"
        if isinstance(given, nn.Module) and hasattr(given, "predict"):
            raise PPOError(
                f"{setting} must be a function of the observation. For a policy, give "
                "lambda observation: module.predict(observation)[0]."
            )
        functions[str(name)] = resolve(REFERENCE.apply(setting, given), setting)
    return functions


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
    if local_path(out) is None or Path(out).is_dir():
        raise PPOError(f"Cannot write {out}: it is a folder or a URL. Name a file on this machine.")
