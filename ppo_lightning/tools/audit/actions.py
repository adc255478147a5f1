"""Measures how a policy moves its continuous actions: its chatter, and its time at the bounds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppo_lightning.envs.spaces.actions import UNBOUNDED, ActionLayout
from ppo_lightning.rollout.action_rate import as_shares_of_range


class ActionUsage(NamedTuple):
    """How one continuous number of the action was used in the nominal episodes.

    Attributes:
        rate: Its mean change from one step to the next, as a share of its range, or in its own
            units if it has no bounds.
        chatter: The part of that change which the next step undoes. It is 0 for a ramp or a switch
            that lasts, half of `rate` for noise, and all of it for a value that alternates.
        at_bounds: The share of the steps that it spent at one of its bounds.
        span: The size of its range in the units of `rate`. That is 1 if it has two bounds, and
            otherwise the range that it covered, if that is larger.
        bounds: Its lowest and highest value, in the environment's units.
        example: Its values in those units, over the start of the episode with the most chatter.
    """

    rate: float
    chatter: float
    at_bounds: float
    span: float
    bounds: tuple[float, float]
    example: list[float]


# A value this close to a bound, as a share of the range, is at that bound.
_NEAR = 1e-3
_EXAMPLE_STEPS = 300


def action_usage(layout: ActionLayout, episodes: Sequence[np.ndarray]) -> dict[str, ActionUsage]:
    """Return the usage of each continuous number, by a name such as `action[0]`.

    Each of `episodes` holds one agent's consecutive actions, in the environment's units.
    """
    if not layout.n_gaussian:
        return {}
    shares = [as_shares_of_range(layout, actions) for actions in episodes]
    changes = [np.diff(one, axis=0) for one in shares]
    undone = [np.minimum(abs(one[1:]), abs(one[:-1])) * (one[1:] * one[:-1] < 0) for one in changes]
    limits = as_shares_of_range(layout, layout.mapping[2:])
    at_bounds = [(one <= limits[0] + _NEAR) | (one >= limits[1] - _NEAR) for one in shares]
    means = [_mean_over_steps(one) for one in ([*map(abs, changes)], undone, at_bounds)]
    covered, usage = np.ptp(np.concatenate(shares), axis=0), {}
    for leaf, columns in layout.columns.items():
        places = () if leaf in layout.categorical else np.ndindex(leaf.shape)
        for column, place in enumerate(places, columns.start):
            number = column - len(layout.segments)
            rate, chatter, share, span = (float(one[number]) for one in (*means, covered))
            low, high = layout.mapping[2:, column].tolist()
            span = 1.0 if max(-low, high) < UNBOUNDED else max(span, 1.0)
            shown = int(np.argmax([one[:_EXAMPLE_STEPS, number].sum() for one in undone]))
            example = episodes[shown][:_EXAMPLE_STEPS, column].tolist()
            name = leaf.name + str(list(place)) * (leaf.size > 1)
            usage[name] = ActionUsage(rate, chatter, share, span, (low, high), example)
    return usage


def _mean_over_steps(episodes: Sequence[np.ndarray]) -> np.ndarray:
    """Return each column's mean over the rows of all the episodes, or 0 if there are none."""
    rows = np.concatenate(episodes)
    return np.asarray(rows.sum(0) / max(len(rows), 1))
