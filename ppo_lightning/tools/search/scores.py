"""The scores of runs, and the statistics that compare configs across the same seeds."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ppo_lightning.checkpoint.migrations import upgrade_score
from ppo_lightning.tools.plots.summary import (
    interquartile_mean,
    margin_of_interquartile_mean,
    margin_of_mean,
)

_MEASURES = {
    "mean_return": "the final policy's mean return",
    "against_random": "the final policy's mean return against a random player",
}


_BELOW_ANY_RETURN = 1e30


class RunScore(NamedTuple):
    """The final evaluation result of one training run, by which `compare` and `tune` rank it.

    `are_rivals` is whether the agents' returns were seen to cancel, as in a zero-sum game. The mean
    return then says nothing, and `against_random`, the score against a random player, counts
    instead.
    """

    mean_return: float
    against_random: float | None = None
    are_rivals: bool = False
    # How far its costs exceed their constraints' thresholds, as `excess_of` gives it.
    excess: float = 0.0

    @classmethod
    def from_plain(cls, stored: Any, has_several_agents: bool) -> Self | None:
        """Rebuild a run's evaluation score from its saved JSON value.

        Return None if an earlier version saved too little, so that the run must be scored again.
        """
        fields = upgrade_score(stored, has_several_agents)
        return None if fields is None else cls(**fields)

    def ranking(self, measure: str) -> float:
        """Return the number that a search maximises: the score, unless a constraint is violated.

        A run that satisfies its constraints ranks above any that does not. Among the others, the
        smaller violation ranks higher.
        """
        return -_BELOW_ANY_RETURN * (1 + self.excess) if self.excess else getattr(self, measure)

    def to_plain(self) -> dict[str, Any]:
        return self._asdict()


DIVERGED = RunScore(math.nan, math.nan)


def measure_of(scores: Collection[RunScore], all_have_pools: bool) -> str:
    """Choose the metric that ranks these runs, and return its field name in `RunScore`.

    It is `against_random`, the score against a random player, where agents compete, and otherwise
    `mean_return`. `all_have_pools` is whether every run trains by self-play against earlier
    policies.
    """
    are_rivals = all_have_pools or any(score.are_rivals for score in scores)
    are_multi_agent = all(score.against_random is not None for score in scores)
    return "against_random" if are_rivals and are_multi_agent else "mean_return"


class ScoreEstimate(NamedTuple):
    """An estimate with its confidence interval, which is unbounded for one seed or tied seeds."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "none"
        bounds = f" ({_short(self.low)} to {_short(self.high)})" * math.isfinite(self.low)
        return _short(self.value) + bounds


def _short(number: float) -> str:
    """Format a number with four significant digits, or as a whole number from 1,000 up."""
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


def _estimate(value: np.ndarray, margin: np.ndarray) -> ScoreEstimate:
    return ScoreEstimate(float(value), float(value - margin), float(value + margin))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`: each config's score on each seed. Print it for a table.

    Attributes:
        seeds: the seeds that each config was run on.
        scores: for each config's name, each seed's score. A run that diverged or failed has NaN.
        measure: what every score is: `mean_return`, or `against_random` where agents compete.
        failures: for the name and the seed of each run that failed, the cause.
        confidence: the chance that the intervals of all the differences from one config hold.
        excess: for each config, how far each seed's costs exceed their constraints' thresholds,
            relative to those thresholds.
    """

    seeds: Sequence[int]
    scores: Mapping[str, Sequence[float]]
    measure: str = "mean_return"
    failures: Mapping[tuple[str, int], str] = dataclasses.field(default_factory=dict)
    confidence: float = 0.95
    excess: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        found: Mapping[tuple[str, int], RunScore],
        names: Sequence[str],
        seeds: Sequence[int],
        measure: str,
        failures: Mapping[tuple[str, int], str],
    ) -> Self:
        """Build a comparison from scores by (name, seed). A run without a score gets NaN."""
        values = {run: getattr(score, measure) for run, score in found.items()}
        scores = {name: [values.get((name, seed), math.nan) for seed in seeds] for name in names}
        excess = {
            name: [found.get((name, seed), DIVERGED).excess for seed in seeds] for name in names
        }
        return cls(seeds, scores, measure, failures, excess=excess)

    @property
    def best(self) -> str:
        """The name of the best config: the highest estimate among those that violate the least.

        Configs are ranked by having a score on every seed, then by the number of runs that violate
        a constraint, then by the total violation, and then by their estimate.
        """

        def rank(name: str) -> tuple[Any, ...]:
            value, excess = self.estimate(name).value, self.excess.get(name, ())
            return (
                not math.isnan(value),
                -np.count_nonzero(excess),
                -sum(excess),
                np.nan_to_num(value),
            )

        return max(self.scores, key=rank)

    def estimate(self, name: str) -> ScoreEstimate:
        """Return the interquartile mean of a config's scores, as (value, low, high) at 95%."""
        scores = np.array(self.scores[name], float)
        if np.isnan(scores).any():
            return ScoreEstimate(math.nan, math.nan, math.nan)
        return _estimate(interquartile_mean(scores), margin_of_interquartile_mean(scores))

    def difference(self, name: str, baseline: str) -> ScoreEstimate:
        """Return the mean lead of `name` over `baseline`, paired by seed, as (value, low, high)."""
        leads = np.subtract(self.scores[name], self.scores[baseline], dtype=float)
        # Bonferroni's correction: each further config is another chance of a false lead.
        risk = (1 - self.confidence) / max(len(self.scores) - 1, 1)
        return _estimate(leads.mean(), margin_of_mean(leads, 1 - risk))

    def _summary(self, name: str) -> str:
        """Return a config's table cell: its estimate, or how many runs diverged or failed."""
        failed = sum(one == name for one, _ in self.failures)
        counts = {"diverged": sum(map(math.isnan, self.scores[name])) - failed, "failed": failed}
        missing = [f"{count} of {len(self.seeds)} {how}" for how, count in counts.items() if count]
        return ", ".join(missing) or self._worded(self.estimate(name))

    def _worded(self, estimate: ScoreEstimate) -> str:
        """Format an estimate, with a note if it has no interval because all seeds tie."""
        is_a_tie = len(self.seeds) > 1 and estimate.low == -math.inf
        return str(estimate) + " (the same on every seed)" * is_a_tie

    def __str__(self) -> str:
        first, *others = self.scores
        lead = f"mean difference from {first} ({self.confidence:.0%} interval)"
        rows = [["config", "interquartile mean (95% interval)", lead]]
        for name in self.scores:
            difference = self._worded(self.difference(name, first)) * (name != first)
            rows.append([name, self._summary(name), difference])
        rows = [[_in_a_cell(text) for text in row[: 3 if others else 2]] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        lines += ["", f"Each score is {self.measure}, {_MEASURES[self.measure]}."]
        lines += [f"Seeds: {', '.join(map(str, self.seeds))}."]
        violations = {name: np.count_nonzero(own) for name, own in self.excess.items() if any(own)}
        for name, count in violations.items():
            lines.append(
                _in_a_cell(f"{name} violated a constraint on {count} of {len(self.seeds)} seeds.")
            )
        if violations:
            lines.append(_in_a_cell(f"With the constraints put first, the best is {self.best}."))
        for (name, seed), cause in sorted(self.failures.items()):
            lines.append(_in_a_cell(f"Seed {seed} of {name} failed. {cause}"))
        return "\n".join(lines + ["Run the same again to retry what failed."] * bool(self.failures))


def _in_a_cell(text: str) -> str:
    """Return text on one line with its pipes escaped, so that it fits a Markdown table."""
    return " ".join(text.splitlines()).replace("|", r"\|")
