"""Turns an audit's measurements into findings: sentences with a figure, and a setting that helps.

A difference is reported only if it is large enough to matter, and if its 95% confidence interval
over the paired episodes excludes 0. Its size is judged against the policy's gain: the amount by
which it beats random actions. That makes the rules the same in any unit of reward.
"""

import statistics
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.tools.audit.actions import ActionUsage
from ppo_lightning.tools.audit.differences import MeanEstimate, figure, lead
from ppo_lightning.tools.audit.result import DELAYS, EVALUATION, NOISE, NOMINAL, RANDOM

# The shares of the gain that matter: as a loss under stress, and as a baseline's lead.
_LARGE_FALL, _LARGE_LEAD = 0.1, 0.05
# In the evaluation environment, a policy has not carried over if it keeps less than half its gain.
# Under a quarter, what is left counts as luck if one random episode in twenty does as well.
_KEPT, _HARDLY_KEPT, _LUCKY = 0.5, 0.25, 0.05
# An action chatters if each step undoes this share of its range. Random actions undo a sixth.
_CHATTER = 0.03
_SMOOTH_RATE = 0.03


class FindingWriter:
    """Compares an audit's rows, and writes a sentence for each fault that they show."""

    def __init__(
        self,
        returns: Mapping[str, Evaluation],
        held_out: Mapping[str, Evaluation],
        varied: Collection[str],
        baselines: Collection[str],
        constraints: Mapping[str, float],
    ) -> None:
        self._returns, self._held_out = returns, held_out
        self._varied, self._baselines, self._constraints = varied, baselines, constraints
        self._nominal = returns[NOMINAL]
        self._gain = lead(self._nominal, returns[RANDOM])
        # A late choice among discrete actions is another decision, which a sound policy need not
        # survive. So delay is scored for every policy, but judged only for a continuous controller.
        self._delays = [name for name in DELAYS if self._nominal.action_rate is not None]

    def findings(self, actions: Mapping[str, ActionUsage]) -> list[str]:
        """Return all the findings, with the gravest kinds first."""
        return [
            *self._no_gain(),
            *self._held_out_loss(),
            *self._broken_constraints(),
            *self._better_baselines(self._nominal, self._returns, ""),
            *self._better_held_out_baselines(),
            *self._chatter(actions),
            *self._falls(),
        ]

    def _no_gain(self) -> Iterator[str]:
        if not self._gain.low > 0:
            yield (
                f"The policy is {_no_better(self._nominal, self._returns[RANDOM])}. Raise "
                "total_timesteps, and test the environment with ppo-lightning check."
            )

    def _held_out_loss(self) -> Iterator[str]:
        """Report a policy that does not carry over to the evaluation environment."""
        if EVALUATION not in self._returns:
            return
        own, random = self._returns[EVALUATION], self._held_out[RANDOM]
        gain = lead(own, random)
        # The episodes there may be of another length, so the gain per step must fall too.
        stretch = statistics.fmean(self._returns[RANDOM].lengths) / statistics.fmean(random.lengths)
        scale = max(stretch, 1) / self._gain.mean if self._gain.low > 0 else np.inf
        is_lower = lead(self._nominal, own).low > 0
        as_good = float(np.mean(np.array(random.returns) >= own.mean_return))
        if not gain.low > 0:
            fault = f"is {_no_better(own, random)}"
        elif is_lower and gain.mean * scale < _HARDLY_KEPT and as_good >= _LUCKY:
            fault = (
                f"is no better than random actions often are: its mean return is "
                f"{figure(own.mean_return)}, and {as_good:.0%} of random episodes earn as much"
            )
        elif is_lower and gain.high * scale < _KEPT:
            fault = (
                f"keeps only {gain.mean * scale:.0%} of its gain over random actions: its mean "
                f"return is {figure(own.mean_return)}, and theirs is {figure(random.mean_return)}"
            )
        else:
            return
        yield (
            f"In the evaluation environment, the policy {fault}. In the training environment it "
            f"earns {figure(self._nominal.mean_return)}, and random actions "
            f"{figure(self._returns[RANDOM].mean_return)}. Train on more varied episodes, and set "
            "evaluation.every to keep the policy that does best on held-out ones."
        )

    def _broken_constraints(self) -> Iterator[str]:
        """Report each constraint whose mean cost is over its threshold, in any row of the policy."""
        names = [NOMINAL, EVALUATION, *self._varied, *self._delays, NOISE]
        for key, limit in self._constraints.items():
            rows = {
                name: self._returns[name].episode_costs[key]
                for name in names
                if name in self._returns
            }
            broken = {
                name: cost
                for name, costs in rows.items()
                # One episode with a cost disproves a threshold of 0, unless others can make up for it.
                if (cost := MeanEstimate.of(costs)).low > limit or limit <= min(costs) < max(costs)
            }
            if broken:
                listed = "; ".join(f"{cost} in the row {name}" for name, cost in broken.items())
                advice = "" if NOMINAL in broken else ", or train under those conditions"
                yield (
                    f"The constraint on {key} is broken. Its threshold is {limit:g}, and its mean "
                    f"cost per episode is {listed}. Give constraints a lower threshold as a margin"
                    f"{advice or ', or raise total_timesteps'}."
                )

    def _better_baselines(
        self, own: Evaluation, rows: Mapping[str, Evaluation], where: str
    ) -> Iterator[str]:
        """Report each baseline in `rows` that clearly beats `own`, and costs no more than it may."""
        for name in filter(rows.__contains__, self._baselines):
            ahead, gain = lead(rows[name], own), lead(own, rows[RANDOM])
            if (
                self._keeps_constraints(rows[name])
                and ahead.low > 0
                and ahead.mean > _LARGE_LEAD * gain.mean
            ):
                yield (
                    f"The baseline {name} beats the policy{where} by {ahead}: it earns "
                    f"{figure(rows[name].mean_return)}, and the policy {figure(own.mean_return)}. "
                    "Give it as demonstrations, so that training starts from it."
                )

    def _keeps_constraints(self, row: Evaluation) -> bool:
        return all(row.costs[key] <= limit for key, limit in self._constraints.items())

    def _better_held_out_baselines(self) -> Iterator[str]:
        if EVALUATION in self._returns:
            where = " in the evaluation environment"
            yield from self._better_baselines(self._returns[EVALUATION], self._held_out, where)

    def _chatter(self, actions: Mapping[str, ActionUsage]) -> Iterator[str]:
        """Report continuous actions that swing back and forth from one step to the next."""
        if not (
            chattering := {name: one for name, one in actions.items() if one.chatter > _CHATTER}
        ):
            return
        name, worst = max(chattering.items(), key=lambda item: item[1].chatter)
        others = f", like {len(chattering) - 1} more of its numbers" * (len(chattering) > 1)
        which = "the next step undoes"
        if len(actions) > 1:
            which = f"{name} changes by {worst.rate:.3f}{others}, and the next step undoes"
        rate = self._nominal.action_rate or 0
        yield (
            f"The action chatters: its action rate, the mean change per step, is {rate:.3f}, where "
            f"that of random actions is {self._returns[RANDOM].action_rate:.3f}, and {which} "
            f"{worst.chatter / worst.rate:.0%} of that change. Set update.max_action_rate, for "
            f"example to {min(_SMOOTH_RATE, rate / 2):.2g}."
        )

    def _falls(self) -> Iterator[str]:
        """Report the delays, the noise and the varied values that cost much of the policy's gain."""
        if not self._gain.low > 0:
            return
        late = {
            f"an action delay of {DELAYS[name]} step{'s' * (DELAYS[name] > 1)}": name
            for name in self._delays
        }
        if falls := [
            f"with {what}, {fall}" for what, name in late.items() if (fall := self._fall(name))
        ]:
            sentence = "; ".join(falls)
            yield (
                f"W{sentence[1:]}. Train with the delay that the real system has, and set "
                "network.memory so that the policy can allow for it. A lower update.max_action_rate "
                "may help too."
            )
        if fall := self._fall(NOISE):
            yield (
                f"With sensor noise of a tenth of each input's standard deviation, {fall}. Add the "
                "real sensors' noise in training, through env_options.wrappers."
            )
        for name in self._varied:
            if fall := self._fall(name):
                yield (
                    f"With {name}, {fall}. Let {name.partition('=')[0]} differ between training "
                    "episodes, and set network.memory if the policy cannot observe it."
                )

    def _fall(self, name: str) -> str | None:
        """Describe how far a row falls below the nominal one, or return None if not by much."""
        if (row := self._returns.get(name)) is None:
            return None
        fall = lead(self._nominal, row)
        if not (fall.low > 0 and fall.mean > _LARGE_FALL * self._gain.mean):
            return None
        return (
            f"the mean return falls from {figure(self._nominal.mean_return)} to "
            f"{figure(row.mean_return)}, a loss of {fall} or {fall.mean / self._gain.mean:.0%} of "
            "the gain over random actions"
        )


def _no_better(own: Evaluation, random: Evaluation) -> str:
    """Describe a policy that these episodes do not show to beat random actions."""
    return (
        f"no better than random actions, as far as {len(own.returns):,} episodes show: its mean "
        f"return is {figure(own.mean_return)} and theirs is {figure(random.mean_return)}, a "
        f"difference of {lead(own, random)}"
    )
