"""Defines `Audit`, the result of an audit."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.tools.audit.actions import ActionUsage
from ppo_lightning.tools.audit.differences import MeanEstimate, figure

NOMINAL, RANDOM, EVALUATION = "nominal", "random", "evaluation"
DELAYS = {"delay=1": 1, "delay=2": 2}
NOISE, NOISE_LEVEL = "noise=0.1", 0.1


def reference_name(name: str, row: str) -> str:
    """Return the name of `random`'s or a baseline's scores in the environment of another row."""
    return name if row == NOMINAL else f"{name} in {row}"


class AuditedEpisode(NamedTuple):
    """One of an audit's nominal episodes, with what is needed to run it again.

    Attributes:
        episode_return: Its return.
        length: Its number of steps.
        seed: The seed for `env.reset`. It is None for EnvPool, whose resets take none.
        place_in_batch: In a batched environment, which of its environments ran the episode.
    """

    episode_return: float
    length: int
    seed: int | None
    place_in_batch: int | None = None


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Printing it gives the scores and the findings.

    Attributes:
        returns: An evaluation for each row, all on the same episode seeds: `nominal` is the policy
            in its training environment, and the others are `random`, `delay=1`, `delay=2`,
            `noise=0.1`, `KEY=VALUE` for each varied value, each baseline's name, and `evaluation`
            if that environment differs.
        action_rate: The nominal `Evaluation.action_rate`. It is None without continuous actions.
        importance: For each observation key, an array of its shape with the mean change of the
            action when that number is shuffled. An observation without keys is `observation`.
        findings: A sentence for each fault that was measured. It is empty for a sound policy.
        actions: For each continuous number of the action, its `rate`, its `chatter` and its share
            of steps `at_bounds`.
        worst_episodes: The nominal episodes with the lowest returns, each with its
            `episode_return`, `length`, `seed` and `place_in_batch`.
        references: The scores of random actions and of the baselines in each other environment,
            under names such as `random in evaluation` and `random in g=12`.
        notes: A sentence for each measurement that needs care in reading, but shows no fault.
        seed: With this `seed`, `PPOModule.evaluate` runs the same episodes.
    """

    returns: dict[str, Evaluation]
    action_rate: float | None
    importance: dict[str, np.ndarray]
    findings: list[str]
    actions: dict[str, ActionUsage] = field(repr=False)
    worst_episodes: list[AuditedEpisode]
    references: dict[str, Evaluation]
    notes: list[str]
    seed: int

    def rows(self) -> dict[str, Evaluation]:
        """Return every score: those of `returns`, and then those of `references`."""
        return self.returns | self.references

    def __str__(self) -> str:
        rows = self.rows()
        width = max(map(len, rows))
        lines = [f"Mean return over {len(rows[NOMINAL].returns):,} episodes:"]
        for name, row in rows.items():
            costs = "".join(f", {key} {figure(cost)}" for key, cost in row.costs.items())
            lines.append(f"  {name:{width}}  {MeanEstimate.of(row.returns)}{costs}")
        if self.action_rate is not None:
            at_bounds = np.mean([one.at_bounds for one in self.actions.values()])
            lines.append(
                f"Action rate {self.action_rate:.3f}; at a bound {at_bounds:.0%} of the time."
            )
        lines += self.notes
        lines.append("Findings:" if self.findings else "There are no findings.")
        return "\n".join([*lines, *(f"- {finding}" for finding in self.findings)])
