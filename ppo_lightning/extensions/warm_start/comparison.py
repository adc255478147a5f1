"""Measures whether two policies act alike, by running both on the same sampled observations."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.envs.spaces.columns import ColumnLayout, is_categorical
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.extensions.warm_start.labels import LabelledPolicy, matched
from ppo_lightning.policy.modes import evaluating

SAMPLES = 64
# A recurrent policy is compared after this many steps on the same observation.
_STEPS = 3
# In probability, or as a share of an action's scale. Float32 rounds by less.
_TOLERANCE = 2e-3


@torch.no_grad()
def count_differences(old: LabelledPolicy, new: LabelledPolicy) -> int:
    """Return in how many of `SAMPLES` observations the new policy acts otherwise than the old.

    Inputs that both have are equal, and the others are random. Only actions that both have count.
    """
    observations = _sample_pair(old, new, np.random.default_rng(0))
    layouts = old.policy.layout.actions, new.policy.layout.actions
    logits = matched(
        old.categories(*layouts[0].categorical), new.categories(*layouts[1].categorical)
    )
    columns = matched(old.numbers(*layouts[0].columns), new.numbers(*layouts[1].columns))
    (p_old, a_old), (p_new, a_new) = map(_act, (old, new), observations, logits)
    taken, put = (own[columns[1] >= len(layouts[1].segments)] for own in columns)
    wanted = a_old[:, taken].clip(*layouts[1].mapping[2:, put])
    scale = np.maximum(layouts[0].mapping[0, taken], 1e-3 * np.maximum(abs(wanted), 1))
    gaps = np.hstack([(a_new[:, put] - wanted) / scale, p_new - p_old])
    return int((abs(gaps) > _TOLERANCE).any(1).sum())


def _act(one: LabelledPolicy, raw: Observations, logits: np.ndarray) -> tuple[Any, Any]:
    """Return a policy's action probabilities and deterministic actions, to check a warm start.

    `logits` holds the indices of the discrete actions to compare. All others are masked out.
    """
    policy, actions = one.policy, one.policy.layout.actions
    inputs, masks = policy.normalize(raw).to(policy.device), None
    states = torch.zeros(SAMPLES, policy.actor.state_size) if policy.state_size else None
    if actions.n_logits:
        masks = torch.zeros(SAMPLES, actions.n_logits, dtype=torch.bool)
        masks[:, logits] = True
    with evaluating(policy), seeded_globals(0):
        for _ in range(_STEPS if policy.state_size else 1):
            distribution, states = policy.act(inputs, masks, states)
    chances = policy.head.probabilities(distribution) if len(logits) else torch.zeros(SAMPLES, 0)
    env_actions = actions.to_env_actions(distribution.mode().numpy(), actions.mapping)
    return chances.numpy()[:, logits], env_actions


def _sample_pair(
    old: LabelledPolicy, new: LabelledPolicy, rng: np.random.Generator
) -> list[Observations]:
    """Return random observations for each of two policies, equal in the inputs that both have."""
    # What has been drawn, by label. The second policy gets the first one's values.
    drawn: dict[Any, np.ndarray] = {}
    known = [set(_categories_seen(one)) for one in (old, new)]
    shared = known[0] & known[1]
    pointers = [pointer for one in (old, new) for pointer in one.policy.layout.pointers]
    size = min([3, *(int(pointer.leaf.space.n) for pointer in pointers)])

    def table(one: LabelledPolicy, layout: ColumnLayout, statistics: Any, rows: int) -> np.ndarray:
        """Draw rows of features from a policy's statistics, reusing values drawn for a label."""
        _, mean, variance = statistics.moments
        result = mean + np.sqrt(abs(variance)) * rng.standard_normal((rows, layout.width))
        for leaf, columns in layout.columns.items():
            own, space = result[:, columns], leaf.space
            if is_categorical(leaf):
                for k, pair in enumerate(zip(one.numbers(leaf), one.values(leaf), strict=True)):
                    label, values = pair
                    usable = [v for v in values if (*label, v) in shared]
                    chosen = rng.choice(usable or list(values), rows)
                    chosen = drawn.setdefault(label, chosen) if usable else chosen
                    own[:, k] = [values.index(value) for value in chosen.tolist()]
                continue
            bounds = (space.low.ravel(), space.high.ravel()) if isinstance(space, Box) else (0, 1)
            own[:] = (own if space.dtype.kind == "f" else own.round()).clip(*bounds)
            for k, label in enumerate(one.numbers(leaf)):
                own[:, k] = drawn.setdefault(label, own[:, k])
        return result

    def sample(one: LabelledPolicy) -> Observations:
        """Draw one policy's observations: its features, images and sets."""
        layout, (statistics, *of_sets) = one.policy.layout.observations, one.policy.all_statistics
        raw = layout.allocate(SAMPLES)
        raw.features[:] = table(one, layout, statistics, SAMPLES)
        for leaf, image in zip(layout.images, raw.images, strict=True):
            pixels = rng.random(image.shape, np.float32) * leaf.space.high
            image[:] = drawn.setdefault((leaf.name, leaf.shape), pixels)
        for own, sets, moments in zip(layout.sets, raw.sets, of_sets, strict=True):
            # The link columns give each element its index, and join the edges in a ring.
            links = (np.arange(size)[:, None] + np.arange(own.n_links)) % size
            elements = table(one, own, moments, SAMPLES * size).reshape(SAMPLES, size, own.width)
            for row in range(SAMPLES):
                sets[row] = np.hstack([links, elements[row]])
        return raw

    return [sample(old), sample(new)]


def _categories_seen(one: LabelledPolicy) -> list[Any]:
    """Return an identifier for each value that a policy's discrete observations can take.

    A warm start uses them to compare the old and the new policy on values that both know.
    """
    layout = one.policy.layout.observations
    leaves = [leaf for own in (layout, *layout.sets) for leaf in own.columns]
    return one.categories(*filter(is_categorical, leaves))
