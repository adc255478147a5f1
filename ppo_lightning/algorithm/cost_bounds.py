"""Decides whether a sample of episodes shows that a policy satisfies a cost constraint."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# No sample can show that a mean is 0, so a threshold of 0 counts as met once no episode has had a
# cost and fewer than this share of all episodes can have one.
_SHARE_AT_THRESHOLD_0 = 0.01


class CostEstimate(NamedTuple):
    """An estimate of a policy's mean episode cost, compared with its constraint's threshold.

    Attributes:
        costs: The sum of the cost over each episode.
        limit: The constraint's threshold on their mean.
        worst: The cost of a bad episode as training saw it, which these may have missed.
    """

    costs: Sequence[float]
    limit: float
    worst: float

    @property
    def mean(self) -> float:
        return statistics.fmean(self.costs)

    @property
    def upper_bound(self) -> float:
        """The one-sided 95% upper confidence bound on the mean episode cost.

        It is Student's t bound, raised as if three of the episodes had the worst cost seen. A rare
        event leaves no variance in a sample that misses it: n episodes without one allow a rate of
        3 / n.
        """
        from scipy.special import stdtrit

        count, mean = len(self.costs), self.mean
        if count < 2:
            return math.inf
        error = float(stdtrit(count - 1, 0.95)) * statistics.stdev(self.costs) / math.sqrt(count)
        return mean + error + 3 * (max(self.worst, *self.costs) - mean) / count

    @property
    def is_broken(self) -> bool:
        """Whether the mean cost is over the threshold."""
        return self.mean > self.limit

    @property
    def is_kept(self) -> bool:
        """Whether the episodes show, with confidence, that the constraint is satisfied."""
        return self.excess == 0

    @property
    def excess(self) -> float:
        """How far the policy is from being shown to satisfy the constraint, for ranking policies.

        It is 0 if that is shown, below 1 if it is not known, and above 1 if the mean cost is over
        the threshold.
        """
        if self.is_broken:
            return 1 + (self.mean - self.limit) / (abs(self.limit) or 1)
        return 1 - 1 / max(self._uncertainty, 1)

    @property
    def _uncertainty(self) -> float:
        """How uncertain it is that the mean cost is under its threshold.

        It is the width of the confidence bound, divided by the gap from the mean to the threshold.
        """
        if self.limit == 0 and not any(self.costs):
            return 3 / len(self.costs) / _SHARE_AT_THRESHOLD_0
        width, room = self.upper_bound - self.mean, self.limit - self.mean
        if not room:
            return math.inf if width else 0.0
        return width / room

    @property
    def episodes_needed(self) -> float:
        """A low estimate of how many episodes like these would show the constraint satisfied."""
        return len(self.costs) * (self._uncertainty if len(self.costs) > 1 else 2)
