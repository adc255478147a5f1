"""Adjusts the Lagrange multiplier of each constraint by PI control (arXiv 2007.03964).

The multiplier follows the cost of the deployed policy, which by default is deterministic. Rollouts
give plenty of data on the cost of the sampling policy, and a few deterministic episodes (a probe)
show how the two differ. The error is relative to the threshold, so the gains suit any units.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from ppo_lightning.algorithm.cost_bounds import CostEstimate
from ppo_lightning.envs.values import COST
from ppo_lightning.rollout.collector import RolloutSummary
from ppo_lightning.update.extension import ExtensionContext

# Both gains are in proportion to the multiplier once that is large.
_PROPORTIONAL = 1.5
# The integral's gain over the whole run, and the least and the most of it for one rollout.
_INTEGRAL, _LEAST_GAIN, _MOST_GAIN = 25.0, 0.05, 0.5
# Both advantages are standardised, so past this the reward has no say anyway.
_LARGEST = 100.0
# The weight of the latest rollout in the sampling policy's cost, and the least weight of a probe.
_SMOOTHING, _LEAST_WEIGHT = 0.3, 0.1
# The target is this share below the threshold, since the cost wanders around its target.
_MARGIN = 0.1
# By the end of the run, the multiplier falls more slowly by this share, so that the last policy is
# likelier to be under the threshold than over it.
_LATE_CAUTION = 0.7
# If no probe is affordable by this share of the run, the sampling policy's cost has to serve.
_WAIT_FOR_A_PROBE = 0.2
_FEW_EPISODES = 10
_START = {"multiplier": 0.0, "integral": 0.0}
Controller = dict[str, float]


class LagrangeMultipliers:
    """Adjusts one Lagrange multiplier for each constraint, with a PI controller.

    Attributes:
        controllers: Each controller's state, by the constraint's key. In it, "cost" is the sampling
            policy's smoothed episode cost, and "shipped" is the estimate for the deployed policy.
    """

    def __init__(self, context: ExtensionContext) -> None:
        self._settings, self._state = context.settings, context.state
        self._n_agents = context.n_agents
        self.controllers: dict[str, Controller] = {}

    def deployed_cost(self, key: str) -> float:
        """Return the deterministic policy's estimated cost per episode, or infinity until known."""
        return self.controllers.get(key, {}).get("shipped", math.inf)

    def value(self, key: str) -> float:
        """Return the current multiplier of one constraint."""
        return self.controllers.get(key, _START)["multiplier"]

    def is_noise_the_cost(self, key: str) -> bool:
        """Return whether exploration noise is what breaks a cost constraint.

        That is so if its multiplier is above 0 and the deterministic policy satisfies it, while the
        stochastic policy of training is far over the threshold.
        """
        controller, threshold = self.controllers.get(key, _START), self._settings.constraints[key]
        if not controller["multiplier"] or controller.get("shipped", math.inf) > threshold:
            return False
        return controller["cost"] > (threshold + abs(threshold) or _cost_near_the_edge(controller))

    def update(self, summaries: Sequence[RolloutSummary]) -> None:
        """Update each multiplier from one rollout, which the run's state already includes.

        An episode's cost is estimated as the mean cost per step times the mean episode length,
        which is known sooner.
        """
        state, settings, thresholds = self._state, self._settings, self._settings.constraints
        episodes = [episode for summary in summaries for episode in summary.episodes]
        if len(episodes) < _FEW_EPISODES:
            episodes = state.recent_episodes[-_FEW_EPISODES:]
        lengths = [episode["length"] for episode in episodes]
        length = statistics.fmean(lengths or [state.collector_states[0]["elapsed"]])
        steps = sum(summary.env_steps for summary in summaries)
        gain = min(max(_INTEGRAL * steps / settings.total_timesteps, _LEAST_GAIN), _MOST_GAIN)
        progress = min(state.env_steps / settings.total_timesteps, 1)
        awaits_probe = settings.evaluation.deterministic and progress < _WAIT_FOR_A_PROBE
        for key, threshold in thresholds.items():
            total = sum(seen.costs[key] for summary in summaries for seen in summary.groups)
            controller = self.controllers.setdefault(key, dict(_START))
            cost = length * total / (self._n_agents * steps)
            controller["cost"] = cost + (1 - _SMOOTHING) * (controller.get("cost", cost) - cost)
            window = max(episodes, state.recent_episodes, key=len)
            if over := [
                one[COST + key] for one in window if one.get(COST + key, threshold) > threshold
            ]:
                controller["worst"] = max(over)
                # A commoner event would show in the latest few episodes.
                if len(over) < len(window) / _FEW_EPISODES:
                    controller["rare_worst"] = max(over)
            controller["shipped"] = _deployed_cost(controller)
            if "probed_cost" in controller or not awaits_probe:
                _step_controller(controller, _error(controller, threshold, progress), gain)

    def note_probe(self, probes: Mapping[str, CostEstimate]) -> None:
        """Update the deployed policy's estimated costs from a few deterministic episodes.

        They replace the estimate if their standard error is under a third of the cost, and are
        averaged into it otherwise. With a threshold of 0, all that counts is whether they had any
        cost.
        """
        for key, probe in probes.items():
            controller = self.controllers[key]
            expected, count, weight = _deployed_cost(controller), len(probe.costs), 1.0
            if count > 1:
                variance = statistics.variance(probe.costs)
                controller["variance"] = 0.2 * variance + 0.8 * controller.get("variance", variance)
            variance, sampled = controller.get("variance", 0), self._recent_costs(key)
            if 2 * sampled.count(0) > len(sampled):
                # A probe that has missed a rare event shows no variance, but the rollouts do.
                variance = max(variance, controller["cost"] * controller.get("worst", 0))
            if probe.limit and variance > 0:
                precision = count * (max(abs(probe.limit), abs(expected)) / 3) ** 2 / variance
                weight = min(max(precision, _LEAST_WEIGHT), 1)
            controller["probed_cost"] = (1 - weight) * expected + weight * probe.mean
            controller["cost_when_probed"] = controller["cost"]
            if probe.is_broken:
                controller["cost_when_broken"] = controller["cost"]

    def is_within_threshold(self, key: str, probe: CostEstimate) -> bool:
        """Return whether the deterministic policy meets a cost constraint's threshold.

        Both the mean cost of the latest test episodes (`probe`) and the running estimate must.
        """
        return not probe.is_broken and self.controllers[key]["probed_cost"] <= probe.limit

    def estimate_costs(self, costs: Mapping[str, Sequence[float]]) -> dict[str, CostEstimate]:
        """Return an estimate of each constraint's mean episode cost, from the episodes' `costs`.

        Each also gets the worst episode cost seen in training, to allow for rare costly episodes.
        """
        estimates = {}
        for key, threshold in self._settings.constraints.items():
            seen = self._recent_costs(key)[-_FEW_EPISODES:]
            # If many episodes once exceeded the threshold, that was another policy, and no rare
            # event. But episodes without any cost show nothing of how large one is.
            name = "rare_worst" if all(costs[key]) else "worst"
            worst = self.controllers.get(key, {}).get(name, min(costs[key]))
            estimates[key] = CostEstimate(costs[key], threshold, max([worst, *seen]))
        return estimates

    def _recent_costs(self, key: str) -> list[float]:
        """Return one constraint's cost in each recent training episode."""
        return [one[COST + key] for one in self._state.recent_episodes if COST + key in one]


def _deployed_cost(controller: Controller) -> float:
    """Estimate the deterministic policy's current episode cost, for one constraint.

    It is the cost last measured in test episodes, adjusted by how the stochastic policy's cost in
    training has changed since then.
    """
    if "probed_cost" not in controller:
        return controller["cost"]
    probed, then = controller["probed_cost"], controller["cost_when_probed"]
    # Where noise causes most of the cost, it also causes most of the cost's changes.
    share = probed / then if 0 <= probed < then else 1
    return probed + share * (controller["cost"] - then)


def _cost_near_the_edge(controller: Controller) -> float:
    """Estimate the training cost at which the deterministic policy nears a constraint's limit.

    It is half of the stochastic policy's episode cost when test episodes of the deterministic
    policy last broke the constraint.
    """
    return controller.get("cost_when_broken", 0) / 2


def _error(controller: Controller, threshold: float, progress: float) -> float:
    """Return the error for the PI controller of a Lagrange multiplier, in [-1, 1].

    It is how far the deployed (deterministic) policy's cost is above its target, which lies a
    safety margin below the constraint's `threshold`.
    """
    deployed, sampled = controller["shipped"], controller["cost"]
    # A cost that varies between episodes is measured less well, and so needs a wider margin.
    spread = min(math.sqrt(controller.get("variance", 0)) / 2, 2 * _MARGIN * abs(threshold))
    target = threshold - max(_MARGIN * abs(threshold), spread)
    if deployed > target > 0:
        # If noise causes most of the sampled cost, its gradient says little of the deployed cost.
        own_share = min(2 * deployed / sampled, 1) if sampled > 0 else 1
        return min(math.log(deployed / target), 1) * own_share**4
    if deployed or target:
        error = min(max((deployed - target) / max(abs(deployed), abs(target)), -1), 1)
    else:
        # A cost of 0 does not show the policy's margin to a threshold of 0, but the sampling
        # policy's cost does. Near the edge it creeps closer at first, and backs away at the end.
        edge, creep = _cost_near_the_edge(controller), -0.1 + 0.7 * max(progress - 0.5, 0)
        error = min(sampled / edge - 1, creep) if edge > 0 else -1
    return error if error > 0 else error * (1 - _LATE_CAUTION * progress)


def _step_controller(controller: Controller, error: float, gain: float) -> None:
    """Take one PI step: update the controller's integral and multiplier from the error."""
    integral = controller["integral"]
    integral = min(max(integral + gain * error * max(integral, 1), 0), _LARGEST)
    reaction = _PROPORTIONAL * error * max(integral, 1)
    controller |= {"multiplier": max(integral + reaction, 0), "integral": integral}
