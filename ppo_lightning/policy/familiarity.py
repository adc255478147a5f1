"""Finds the features of an observation that are not finite, or far outside what training saw.

`familiar_ranges` gives each feature a lowest and a highest value, from the policy's observation
statistics and its space. `PPOModule.unfamiliar` and every exported file only compare with those.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from ppo_lightning.algorithm.moments import Moments, varies
from ppo_lightning.envs.spaces.actions import UNBOUNDED
from ppo_lightning.envs.spaces.arrays import Array
from ppo_lightning.envs.spaces.columns import ColumnLayout
from ppo_lightning.envs.spaces.layout import AGENT, OWN
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.envs.values import read_leaf, require_shape
from ppo_lightning.policy.normalization import OBSERVATION_LIMIT, UNSEEN
from ppo_lightning.policy.policy import Policy
from ppo_lightning.policy.prediction import batch_of

# By Chebyshev's inequality, under a thousandth of any distribution lies this many standard
# deviations from its mean, however heavy its tails are.
_DEVIATIONS = 32.0
# A feature that rests at a bound may leave it by this many times the size of its usual events.
_EVENTS = 4.0
_LARGEST = float(np.finfo(np.float32).max)


class FamiliarRange(NamedTuple):
    """The values that are familiar in one part (`leaf`) of an observation.

    Attributes:
        leaf: A part of the observation, or of the elements of a set.
        names: The name of each of its features. An image has one name for all its pixels.
        limits: [2, names], the lowest and the highest familiar value, in the environment's units.
            They are finite, so no NaN or infinity lies between them.
        set_number: The index of the set whose elements hold `leaf`, or None.
    """

    leaf: SpaceLeaf
    names: list[str]
    limits: np.ndarray
    set_number: int | None = None


_RANGES = weakref.WeakKeyDictionary[Policy, tuple[list[Moments], list[FamiliarRange]]]()


def unfamiliar_features(policy: Policy, observation: Any) -> list[str]:
    """Return the names of the unfamiliar features of an observation, or of any in a batch."""
    batch, sets = batch_of(policy, observation), policy.layout.observations.sets
    found = []
    for leaf, names, limits, number in familiar_ranges(policy):
        if number is None:
            require_shape(leaf, values := read_leaf(leaf, observation), batch)
        else:
            layout, given = sets[number], sets[number].part_of(observation)
            rows = [layout.read(one, checks_values=False) for one in (given if batch else [given])]
            features = np.concatenate([layout.empty, *rows])[:, layout.n_links :]
            values = features[:, layout.columns[leaf]] + leaf.start
        flags = lies_outside(values.reshape(-1, len(names)), limits).any(0)
        found += [names[place] for place in flags.nonzero()[0]]
    return found


def lies_outside(values: Array, limits: Array) -> Array:
    """Return whether each of `values` is a NaN, or outside `limits`. It takes arrays or tensors."""
    return ~((values >= limits[0]) & (values <= limits[1]))


def familiar_ranges(policy: Policy) -> list[FamiliarRange]:
    """Return the familiar values of each part of the observation that the actor sees."""
    moments = [statistics.moments for statistics in policy.all_statistics]
    kept = _RANGES.get(policy)
    if kept is None or any(now is not then for now, then in zip(moments, kept[0], strict=True)):
        kept = _RANGES[policy] = moments, list(_ranges(policy, moments))
    return kept[1]


def _ranges(policy: Policy, moments: list[Moments]) -> Iterator[FamiliarRange]:
    """Yield the familiar ranges in the order of the space, given each normaliser's `moments`."""
    layout, is_agent = policy.layout.observations, bool(policy.layout.root)

    def name_of(leaf: SpaceLeaf) -> str:
        return leaf.name.replace(f".{OWN}", "", 1) if is_agent else leaf.name

    for leaf in layout.public:
        if leaf in layout.images:
            bounds = np.array([[leaf.space.low.min()], [leaf.space.high.max()]], float)
            yield FamiliarRange(leaf, [name_of(leaf)], _finite(_around_space(_known(bounds))))
        elif leaf in layout.columns and leaf.size and not (is_agent and leaf.path == (AGENT,)):
            names = _feature_names(name_of(leaf), leaf.shape)
            yield FamiliarRange(leaf, names, _limits(leaf, layout, moments[0]))
        for number, one in enumerate(layout.sets):
            for part in one.parts if one.leaf is leaf else ():
                if part.size:
                    names = _feature_names(name_of(part), part.shape, ":")
                    yield FamiliarRange(
                        part, names, _limits(part, one, moments[1 + number]), number
                    )


def _feature_names(name: str, shape: tuple[int, ...], *leading: str) -> list[str]:
    """Return `name` with each index into `shape`, as in `name[1, 0]`, after any `leading` ones."""
    indices = (", ".join(map(str, (*leading, *index))) for index in np.ndindex(shape))
    return [f"{name}[{index}]" if index else name for index in indices]


def _limits(leaf: SpaceLeaf, layout: ColumnLayout, moments: Moments) -> np.ndarray:
    """Return the lowest and the highest familiar value of each feature of `leaf`, as [2, size]."""
    columns = layout.columns[leaf]
    own = Moments(moments.samples, moments.mean[columns], moments.variance[columns])
    # An imported model has the initial 0 and 1 for the keys that it did not normalise.
    is_placeholder = (own.variance == UNSEEN) | ((own.mean == 0) & (own.variance == 1))
    is_measured = ~is_placeholder & (own.samples > 0)
    is_constant = is_measured & ~varies(own, layout.precise[columns])
    if not isinstance(leaf.space, Box):
        # The mean of a category's index does not tell which categories occurred, unless one did.
        every = np.stack([0 * leaf.categories, leaf.categories - 1])
        return leaf.start + np.where(is_constant, own.mean.round(), every)
    bounds = _known(np.array([leaf.space.low.ravel(), leaf.space.high.ravel()], float))
    limits = np.where(is_measured, _around_mean(own, bounds), _around_space(bounds))
    return _finite(np.where(is_constant, _widened(np.stack([own.mean] * 2)), limits))


def _around_mean(moments: Moments, bounds: np.ndarray) -> np.ndarray:
    """Return the limits of features that varied in training, and whose space has these `bounds`."""
    mean, variance = moments.mean, abs(moments.variance)
    # A feature with the variance of a coin takes only 0 and 1, whatever its space says.
    is_flag = np.isclose(variance, mean * (1 - mean), rtol=1e-6, atol=0)
    bounds = np.where(is_flag, [[0.0], [1.0]], bounds)
    outward = np.array([[-1.0], [1.0]])
    room = outward * (bounds - mean)
    with np.errstate(all="ignore"):
        # No distribution within the bounds has a larger variance than the product of the room on
        # its two sides. One that has shows that the environment does not keep to its space.
        is_kept = (room > 0).all(0) & (variance <= 1.001 * room.prod(0))
        # A feature that is mostly at one bound, such as a one-hot column, has a small variance
        # however large its rare events are. Their size is that variance over the room behind it.
        events = np.where(is_kept, variance / room[::-1], 0)
    reach = np.maximum(_DEVIATIONS * np.sqrt(variance), _EVENTS * events)
    # Past a bound, the limit is nearer: it is where normalisation starts to clip.
    to_bound = np.maximum(outward * (_widened(bounds) - mean), OBSERVATION_LIMIT * variance**0.5)
    return mean + outward * np.where(is_kept, np.minimum(reach, to_bound), reach)


def _around_space(bounds: np.ndarray) -> np.ndarray:
    """Return the limits of features without statistics: `bounds`, and as much on each side."""
    low, high = bounds
    return _widened(np.stack([low - (high - low), high + (high - low)]))


def _known(bounds: np.ndarray) -> np.ndarray:
    """Return a space's [2, size] bounds, with an infinity wherever one stands for "no bound"."""
    return np.where(abs(bounds) < UNBOUNDED, bounds, [[-np.inf], [np.inf]])


def _widened(limits: np.ndarray) -> np.ndarray:
    """Return [2, size] limits moved apart by more than any dtype rounds them."""
    return limits + np.array([[-1], [1]]) * (1e-3 * abs(limits) + 1e-6)


def _finite(limits: np.ndarray) -> np.ndarray:
    return limits.clip(-_LARGEST, _LARGEST)
