"""Chooses actions with a policy's PyTorch networks, and writes them into a `RolloutBuffer`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.envs.spaces.arrays import Array, as_tensor, like
from ppo_lightning.envs.spaces.masks import find_empty_mask
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.policy.policy import Policy

# Log-probabilities are computed in one batch, once the actor's outputs hold this many numbers.
_NUMBERS_PER_CHUNK = 2**20
# Maps the actor's outputs, masks and buffer rows to actions, or to None if any is not finite.
Sampler = Callable[[Tensor, Array, Any], Array]


@contextlib.contextmanager
def act(
    policy: Policy,
    steps: RolloutBuffer,
    noise: np.ndarray | None,
    precision: Callable[[], Any] = contextlib.nullcontext,
) -> Iterator[ActionChooser]:
    """Yield an `ActionChooser` that runs `policy` on the observations in `steps`.

    Actions are sampled with `noise`. Without it, the most likely action is taken. The sampled
    actions' log-probabilities are complete only when the context ends.
    """
    layout, device, inference = steps.layout, policy.device, torch.inference_mode()
    sample, exact = _sampler(policy, steps, noise), layout.actions.mapping
    mapping = tuple(
        like(exact.astype(layout.actions.dtype) if steps.device else exact, steps.actions)
    )
    has_categories, has_memory = not layout.observations.continuous.all(), steps.states.shape[1] > 0
    numbers = np.arange(len(steps.first))
    waiting: list[tuple[np.ndarray, Tensor]] = []

    def choose(when: int | np.ndarray) -> bool:
        """Write the actions for step `when`. Return False if an input or an output is unusable."""
        # Always run all the environments, since the batch's size decides how products round.
        rows, wanted = steps.rows_at(when)
        observations = steps.observations.take(rows)
        masks = steps.masks[rows] if steps.masked else None
        # A category out of range cannot be looked up. A NaN shows later, in the outputs.
        if has_categories and not layout.observations.are_usable(observations.features).all():
            return False
        if masks is not None and find_empty_mask(masks, layout.actions):
            return False
        states = None
        if has_memory:
            kept = like(~steps.first[rows, None], steps.states)
            states = as_tensor(steps.states[rows] * kept, device)
        with inference, precision():
            observations = observations.to(device) if steps.device else observations
            raw_outputs, states = policy.step(policy.normalize(observations).to(device), states)
            # A network may reuse the tensor that it gives.
            outputs = raw_outputs.clone()
            actions = sample(outputs, masks, rows)
        if actions is None:
            return False
        if not isinstance(when, int):
            rows, actions, outputs = rows[wanted], actions[wanted], outputs[wanted]
        if states is not None:
            steps.states[steps.n_envs :][rows] = like(states, steps.states)[wanted]
        steps.actions[rows] = actions
        steps.env_actions[rows] = layout.actions.to_env_actions(steps.actions[rows], mapping)
        if noise is not None:
            waiting.append((numbers[rows], outputs))
            if len(waiting) * math.prod(outputs.shape) > _NUMBERS_PER_CHUNK:
                store_log_probs()
        return True

    def store_log_probs() -> None:
        """Compute and store the log-probabilities of the actions that still lack them."""
        rows, pieces = zip(*waiting, strict=True)
        order = np.argsort(rows := np.concatenate(rows))
        rows, masks = rows[order], None
        if steps.masked:
            masks = as_tensor(steps.masks[rows], device)
        with inference, precision():
            outputs = torch.cat(pieces)[order]
            distribution = policy.head(outputs, policy.actor.log_std, masks)
            log_probs = distribution.log_prob(as_tensor(steps.actions[rows], device))
        steps.log_probs[rows] = like(log_probs.float(), steps.log_probs)
        waiting.clear()

    yield ActionChooser(choose, in_step=policy.actions_depend_on_batch)
    if waiting:
        store_log_probs()


def _sampler(policy: Policy, steps: RolloutBuffer, noise: np.ndarray | None) -> Sampler:
    """Return a function that turns the actor's outputs into sampled, or most likely, actions."""
    device, log_std = policy.device, policy.actor.log_std
    draws = None if noise is None else as_tensor(noise, device)
    # A Gaussian's actions are not finite if its outputs are not. A category's index always is.
    shows_nans = not (policy.layout.actions.segments or policy.head.has_custom_distribution)

    def sample(outputs: Tensor, masks: Array, rows: Any) -> Array:
        masks = None if masks is None else as_tensor(masks, device)
        distribution = policy.head(outputs, log_std, masks)
        actions = distribution.mode() if draws is None else distribution.sample(draws[rows])
        is_finite = math.isfinite(actions.sum() if shows_nans else outputs.sum() + actions.sum())
        return like(actions, steps.actions) if is_finite else None

    return sample
