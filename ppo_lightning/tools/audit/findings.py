"""Turns an audit's measurements into findings: sentences with a figure, and a setting that helps.

A difference is reported only if it is large enough to matter, and if its 95% confidence interval
over the paired episodes excludes 0. Its size is judged against the policy's gain: the amount by
which it beats random actions. That makes the rules the same in any unit of reward.
"""

import statistics
from collections.abc import Iterator, Mapping

import numpy as np

from ppo_lightning.rollout.evaluation import Evaluation, excess_of
from ppo_lightning.settings.options import Settings
from ppo_lightning.tools.audit.actions import ActionUsage
from ppo_lightning.tools.audit.differences import MeanEstimate, figure, lead
from ppo_lightning.tools.audit.plan import AuditPlan
from ppo_lightning.tools.audit.result import (
    DELAYS,
    EVALUATION,
    NOISE,
    NOMINAL,
    RANDOM,
    reference_name,
)

# The shares of the gain that matter: as a loss under stress, and as a baseline's lead.
_LARGE_FALL, _LARGE_LEAD = 0.1, 0.05
# In another environment, a policy has not carried over if it keeps under two thirds of its gain.
# Under a quarter, what is left counts as luck if one random episode in twenty does as well.
_KEPT, _HARDLY_KEPT, _LUCKY = 2 / 3, 0.25, 0.05
# An action chatters if each step undoes this share of its range. Random actions undo a sixth.
_CHATTER = 0.03
_SMOOTH_RATE = 0.03


class FindingWriter:
    """Compares an audit's rows, and writes a sentence for each fault that they show."""

    def __init__(self, rows: Mapping[str, Evaluation], plan: AuditPlan, settings: Settings) -> None:
        self._rows, self._plan, self._settings = rows, plan, settings
        self._nominal, self._random = rows[NOMINAL], rows[RANDOM]
        self._gain = lead(self._nominal, self._random)
        # A late choice among discrete actions is another decision, which a sound policy need not
        # survive. So a fall under delay is a finding for a continuous controller, and else a note.
        self._is_continuous = self._nominal.action_rate is not None

    def findings(self, actions: Mapping[str, ActionUsage]) -> list[str]:
        """Return all the findings, with the gravest kinds first."""
        return [
            *self._no_gain(),
            *self._held_out_loss(),
            *self._broken_constraints(),
            *self._better_baselines(),
            *self._excess_action_rate(),
            *self._chatter(actions),
            *self._falls(),
        ]

    def notes(self) -> Iterator[str]:
        """Yield a sentence for each measurement that needs care in reading, but shows no fault."""
        rows = self._rows
        for name in (NOMINAL, EVALUATION):
            if name in rows and rows[name].is_one_episode:
                yield f"The episodes of {name} were all the same, so they amount to one."
        for name in self._plan.varied:
            if name in (*DELAYS, NOISE):
                yield f"The row {name} is the environment's own keyword, as vary gives it."
            if (rows[name], rows[reference_name(RANDOM, name)]) == (self._nominal, self._random):
                yield f"{name} changed nothing: its episodes scored exactly as the nominal ones."
        if not self._is_continuous and (falls := self._falls_under_delay()):
            yield f"{falls}. That matters only if the real system applies its choices late."
        if cut := [name for name, row in rows.items() if row.n_cut]:
            yield f"Episodes were cut at env_options.episode_cutoff in {', '.join(cut)}."

    def _no_gain(self) -> Iterator[str]:
        """Report a policy that does not beat random actions where it was trained."""
        if self._gain.low > 0:
            return
        # Random actions may earn their return by breaking a constraint.
        if self._keeps_constraints(self._random) or not self._keeps_constraints(self._nominal):
            yield (
                f"The policy is {_no_better(self._nominal, self._random)}. Raise "
                "total_timesteps, and test the environment with ppo-lightning check."
            )

    def _held_out_loss(self) -> Iterator[str]:
        """Report a policy that does not carry over to the evaluation environment."""
        if EVALUATION in self._rows and (fault := self._lost_gain(EVALUATION)):
            yield (
                f"In the evaluation environment, the policy {fault}. In the training environment "
                f"it earns {figure(self._nominal.mean_return)}, and random actions "
                f"{figure(self._random.mean_return)}. Train on more varied episodes, and set "
                "evaluation.every to keep the policy that does best on held-out ones."
            )

    def _lost_gain(self, name: str) -> str | None:
        """Describe the policy's gain in a row's environment, or return None if enough is kept."""
        own, random = self._rows[name], self._rows[reference_name(RANDOM, name)]
        gain = lead(own, random)
        if not gain.low > 0:
            is_excused = self._keeps_constraints(own) and not self._keeps_constraints(random)
            return None if is_excused else f"is {_no_better(own, random)}"
        if not (self._gain.low > 0 and lead(self._nominal, own).low > 0):
            return None
        # The episodes there may be shorter, so the gain per step must fall too.
        stretch = statistics.fmean(self._random.lengths) / statistics.fmean(random.lengths)
        scale = max(stretch, 1) / self._gain.mean
        as_good = float(np.mean(np.array(random.returns) >= own.mean_return))
        if gain.mean * scale < _HARDLY_KEPT and as_good >= _LUCKY:
            return (
                f"is no better than random actions often are: its mean return is "
                f"{figure(own.mean_return)}, and {as_good:.0%} of random episodes earn as much"
            )
        if gain.high * scale < _KEPT:
            return (
                f"keeps only {gain.mean * scale:.0%} of its gain over random actions: its mean "
                f"return is {figure(own.mean_return)}, and theirs is {figure(random.mean_return)}"
            )
        return None

    def _broken_constraints(self) -> Iterator[str]:
        """Report each constraint whose mean cost is over its threshold, in a row of the policy.

        In the rows under stress, the whole confidence interval must be over it.
        """
        judged = [name for name in self._plan.disturbed if self._is_continuous or name == NOISE]
        for key, limit in self._settings.constraints.items():
            over = {}
            for name in (*self._plan.evaluators, *judged):
                cost = MeanEstimate.of(costs := self._rows[name].episode_costs[key])
                # No interval is needed if no episode is under the threshold, as with one of 0.
                needs_proof = name not in (NOMINAL, EVALUATION) and min(costs) < limit
                if (cost.low if needs_proof else cost.mean) > limit:
                    over[name] = f"{cost} in the row {name}"
            if over:
                advice = "raise total_timesteps" if NOMINAL in over else "train in those conditions"
                yield (
                    f"The constraint on {key} is not kept: its threshold is {limit:g}, and its "
                    f"mean cost per episode is {over.get(NOMINAL) or '; '.join(over.values())}. "
                    f"Give constraints a lower threshold as a margin, or {advice}."
                )

    def _keeps_constraints(self, row: Evaluation) -> bool:
        return not excess_of(row.costs, self._settings.constraints)

    def _better_baselines(self) -> Iterator[str]:
        """Report each baseline that clearly beats the policy within the constraints, once."""
        for name in self._plan.baselines:
            for row in self._plan.evaluators:
                own = self._rows[row]
                other, random = (self._rows[reference_name(one, row)] for one in (name, RANDOM))
                ahead, enough = lead(other, own), _LARGE_LEAD * lead(own, random).mean
                if self._keeps_constraints(other) and ahead.low > 0 and ahead.mean > enough:
                    where = f" in the row {row}" * (row != NOMINAL)
                    can_teach = row == NOMINAL and not own.by_agent
                    yield (
                        f"The baseline {name} beats the policy{where} by {ahead}: it earns "
                        f"{figure(other.mean_return)}, and the policy {figure(own.mean_return)}. "
                        + (
                            "Give it as demonstrations, so that training starts from it."
                            if can_teach
                            else "Raise total_timesteps, and train in those conditions."
                        )
                    )
                    break

    def _excess_action_rate(self) -> Iterator[str]:
        """Report an action rate that is over the limit which the policy was trained to keep."""
        limit, rate = self._settings.update.max_action_rate, self._nominal.action_rate
        if not (limit and rate and rate > limit):
            return
        if MeanEstimate.of(self._nominal.episode_action_rates).low > limit:
            yield (
                f"The action rate is {rate:.3g}, which is over update.max_action_rate, {limit:g}. "
                "Raise total_timesteps, so that the penalty has time to take effect."
            )

    def _chatter(self, actions: Mapping[str, ActionUsage]) -> Iterator[str]:
        """Report continuous actions that swing back and forth from one step to the next."""
        shares = {name: one.chatter / one.span for name, one in actions.items()}
        if not (count := sum(share > _CHATTER for share in shares.values())):
            return
        name = max(shares, key=shares.__getitem__)
        worst, rate = actions[name], self._nominal.action_rate or 0
        detail = "The next step"
        if len(actions) > 1:
            detail = (
                f"This concerns {count} of its {len(actions)} numbers. The worst, {name}, changes "
                f"by {worst.rate:.3f}, and the next step"
            )
        yield (
            f"The action chatters: its action rate, the mean change per step, is {rate:.3f}, and "
            f"that of random actions is {self._random.action_rate:.3f}. {detail} undoes "
            f"{worst.chatter / worst.rate:.0%} of that change. Set update.max_action_rate, for "
            f"example to {min(_SMOOTH_RATE * worst.span, rate / 2):.2g}."
        )

    def _falls(self) -> Iterator[str]:
        """Report the delays, the noise and the varied values that cost much of the gain."""
        if self._is_continuous and (falls := self._falls_under_delay()):
            yield (
                f"{falls}. Train with the delay that the real system has, and set network.memory "
                "so that the policy can allow for it."
            )
        if NOISE in self._plan.disturbed and (fall := self._fall(NOISE)):
            yield (
                f"With sensor noise of a tenth of each input's standard deviation, {fall}. Add the "
                "real sensors' noise in training, through env_options.wrappers."
            )
        for name in self._plan.varied:
            if fall := self._fall(name):
                random = self._rows[reference_name(RANDOM, name)].mean_return
                lost = self._lost_gain(name)
                there = f"the policy {lost}" if lost else f"random actions earn {figure(random)}"
                yield (
                    f"With {name}, {fall}. There, {there}. Let {name.partition('=')[0]} differ "
                    "between training episodes, and set network.memory if the policy cannot "
                    "observe it."
                )

    def _falls_under_delay(self) -> str:
        """Describe the delays that cost much of the policy's gain, or return "" if none does."""
        return ". ".join(
            f"With an action delay of {steps} step{'s' * (steps > 1)}, {fall}"
            for name, steps in DELAYS.items()
            if name in self._plan.disturbed and (fall := self._fall(name))
        )

    def _fall(self, name: str) -> str | None:
        """Describe how far a row falls below the nominal one, or return None if not by much."""
        row, gain = self._rows[name], self._gain
        fall = lead(self._nominal, row)
        if not (gain.low > 0 and fall.low > 0 and fall.mean > _LARGE_FALL * gain.mean):
            return None
        return (
            f"the mean return falls from {figure(self._nominal.mean_return)} to "
            f"{figure(row.mean_return)}, a loss of {fall} or {fall.mean / gain.mean:.0%} of the "
            "gain over random actions"
        )


def _no_better(own: Evaluation, random: Evaluation) -> str:
    """Describe a policy that these episodes do not show to beat random actions."""
    return (
        f"no better than random actions, as far as {len(own.returns):,} episodes show: its mean "
        f"return is {figure(own.mean_return)} and theirs is {figure(random.mean_return)}, a "
        f"difference of {lead(own, random)}"
    )
