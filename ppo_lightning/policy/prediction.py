"""Runs a policy on the user's raw observations, singly or in a batch, as in `predict`."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Tuple
from torch import Tensor

from ppo_lightning.envs.spaces.arrays import as_tensor
from ppo_lightning.envs.spaces.layout import STATE
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.envs.spaces.masks import find_empty_mask, write_allowed, write_mask
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.values import to_numpy
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.distributions import Distribution, draw_noise
from ppo_lightning.policy.memory import SequenceIndex
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.networks import LastHiddenLayer
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy

if TYPE_CHECKING:
    from ppo_lightning.fused.numpy_networks import NumpyNetwork


def predict(
    policy: Policy,
    observation: Any,
    state: Any,
    episode_start: Any,
    action_masks: Any,
    rng: np.random.Generator | None,
    in_pytorch: bool = False,
) -> tuple[Any, np.ndarray | None]:
    """Return the action for an observation or a batch of them, and the next hidden state.

    The action is the most likely one, or is sampled if `rng` is given. It is in the format of the
    environment's action space. With `in_pytorch`, NumPy does not stand in for the networks.
    """
    network = None if in_pytorch else policy.actor_shortcut.network_for(policy)
    policy, outputs, masks, states, batch = _act(
        policy, network, observation, state, episode_start, action_masks
    )
    actions = policy.layout.actions
    if rng is None and network and network.mode_of and type(outputs) is np.ndarray:
        chosen = network.mode_of(outputs, None if masks is None else masks.numpy())
    else:
        with torch.no_grad():
            distribution = _distribution(policy, outputs, masks)
            if rng is None:
                chosen = to_numpy(distribution.mode())
            else:
                noise = draw_noise(actions, batch[0] if batch else 1, rng)
                chosen = to_numpy(distribution.sample(as_tensor(noise, policy.device)))
    # NumPy is quicker on operands of one dtype.
    chosen = (chosen if batch else chosen[0]).astype(np.float64)
    env_actions = actions.to_env_actions(chosen, actions.mapping)
    return actions.decode(env_actions), None if states is None else states.reshape(*batch, -1)


@torch.no_grad()
def action_probabilities(
    policy: Policy,
    observation: Any,
    state: Any,
    episode_start: Any,
    action_masks: Any,
    in_pytorch: bool = False,
) -> np.ndarray:
    """Return the probability of each discrete action, in the same order as a flat action mask."""
    if not policy.layout.actions.segments:
        raise PPOError(f"{policy.layout.actions.space} has no categories to give probabilities of.")
    network = None if in_pytorch else policy.actor_shortcut.network_for(policy)
    policy, outputs, masks, _, batch = _act(
        policy, network, observation, state, episode_start, action_masks
    )
    distribution = _distribution(policy, outputs, masks)
    return to_numpy(policy.head.probabilities(distribution)).reshape(*batch, -1)


def _act(
    policy: Policy,
    network: "NumpyNetwork | None",
    observation: Any,
    state: Any,
    episode_start: Any,
    action_masks: Any,
) -> tuple[Policy, Any, Tensor | None, np.ndarray | None, tuple[int, ...]]:
    """Check and normalise the user's inputs, and run the actor on them.

    Returns the policy that was used (see `read_masks`), the outputs of `network` or else PyTorch's
    action distribution, then the masks, the next hidden states and the batch's shape.
    """
    raw, batch = read_raw(policy, observation, policy.layout.observations.public)
    masks = None
    if action_masks is not None or not network or network.needs_masks:
        policy, masks = read_masks(policy, raw, observation, action_masks, batch)
    states = _read_states(policy, state, episode_start, len(raw.features))
    if network and len(raw.features) <= network.most_rows:
        results = network.run(raw.features, states)
        states = None if states is None else np.ascontiguousarray(results[1])
        return policy, results[0], masks, states, batch
    with torch.no_grad(), evaluating(policy):
        given = None if states is None else as_tensor(states, policy.device)
        distribution, after = policy.act(policy.normalize(raw).to(policy.device), masks, given)
    return policy, distribution, masks, None if after is None else to_numpy(after), batch


def _distribution(
    policy: Policy, outputs: np.ndarray | Distribution, masks: Tensor | None
) -> Distribution:
    """Return the action distribution for the actor's `outputs`, unless they already are one."""
    if not isinstance(outputs, np.ndarray):
        return outputs
    rows = torch.from_numpy(np.ascontiguousarray(outputs))
    return policy.head.forward(rows, policy.actor.log_std, masks)


def predict_value(policy: Policy, observation: Any) -> Any:
    """Return the critic's value of an observation or a batch, in the environment's units of reward.

    A recurrent critic starts from a hidden state of zeros.
    """
    raw, batch = read_raw(policy, observation, policy.layout.observations.inputs)
    states = np.zeros((len(raw.features), policy.state_size), np.float32)
    network = policy.critic_shortcut.network_for(policy)
    if network and len(states) <= network.most_rows:
        values = network.run(raw.features, states if policy.state_size else None)[0][:, 0]
    else:
        with torch.no_grad(), evaluating(policy):
            inputs = policy.normalize(raw).to(policy.device)
            values = to_numpy(policy.values(inputs, as_tensor(states, policy.device)))
    values = values * policy.reward_scale()
    return values if batch else float(values[0])


def evaluate_actions(
    policy: Policy, observations: Any, actions: Any, action_masks: Any, episode_starts: Any
) -> Outputs:
    """Return the log-probabilities, entropies and values for raw observations and their actions.

    Gradients flow through the result. For a recurrent policy the rows must be consecutive steps,
    and the hidden state is reset at the first row and at each of `episode_starts`.
    """
    raw, batch = read_raw(policy, observations, policy.layout.observations.inputs)
    inputs, rows = policy.normalize(raw).to(policy.device), len(raw.features)
    policy, masks = read_masks(policy, raw, observations, action_masks, batch)
    chosen = torch.from_numpy(policy.layout.actions.encode(actions, rows)).to(policy.device)
    states = sequences = None
    if policy.state_size:
        if episode_starts is None or len(episode_starts) != rows:
            raise PPOError(
                "With memory, the observations must be consecutive steps, and episode_starts must "
                f"say for each of the {rows} whether an episode starts there."
            )
        opens = to_numpy(episode_starts).astype(bool) | (np.arange(rows) == 0)
        states = torch.zeros(rows, policy.state_size, device=policy.device)
        sequences = SequenceIndex.from_starts(opens, policy.device)
    with (hidden := LastHiddenLayer()).watching(policy.actor):
        distribution, values = policy(inputs, masks, states, sequences)
        return Outputs.of(distribution, chosen, values, hidden.latest)


def fit_statistics(policy: Policy, observations: Any) -> None:
    """Replace the policy's observation statistics with those of a batch of raw observations."""
    raw, batch = read_raw(policy, observations, policy.layout.observations.inputs)
    if not batch or batch[0] < 2:
        raise PPOError("fit_statistics needs a batch of two or more observations.")
    for statistics, moments in zip(policy.all_statistics, policy.moments_of(raw), strict=True):
        statistics.assign(moments or statistics.moments)


def read_raw(
    policy: Policy, observation: Any, leaves: Sequence[SpaceLeaf]
) -> tuple[Observations, tuple[int, ...]]:
    """Check the user's observation or batch, and convert it to the policy's `Observations`.

    Only the parts listed in `leaves` are read. Also returns the shape of the batch, which is () for
    a single observation.
    """
    layout = policy.layout.observations
    if (features := layout.read_plain(observation)) is not None:
        return Observations(features), observation.shape[:-1]
    if policy.layout.root and STATE not in observation and leaves[-1].path[0] == STATE:
        raise PPOError("A central critic also needs env_state=, the environment's state.")
    batch = batch_of(policy, observation)
    stored = layout.allocate(batch[0] if batch else 1)
    layout.write(stored, slice(None) if batch else 0, observation, batch, leaves)
    if fault := layout.find_fault(stored):
        raise PPOError(f"Cannot predict: {fault[1]}.")
    return stored, batch


def batch_of(policy: Policy, observation: Any) -> tuple[int, ...]:
    """Return the batch shape of the user's input, or raise if it is the pair that `reset` gives."""
    layout = policy.layout.observations
    if (
        isinstance(observation, tuple)
        and not isinstance(layout.space, Tuple)
        and not layout.leaves[0].varies_in_size
        and isinstance(observation[-1], dict)
    ):
        raise PPOError("Cannot predict: give the observation alone, without the info beside it.")
    return layout.batch_in(observation)


def read_masks(
    policy: Policy, raw: Observations, observation: Any, given: Any, batch: tuple[int, ...]
) -> tuple[Policy, Tensor | None]:
    """Check the user's action masks, and return the policy to use and the masks as a tensor.

    The masks are those `given`, or else those in the observation, or None if none apply. The policy
    is resized if that is needed for its actions to reach every element of the sets in `raw`.
    """
    layout = policy.layout
    if given is None and layout.observations.mask_leaf:
        with contextlib.suppress(KeyError):
            given = layout.mask_in(observation)
    if given is None and policy.trained_with_masks:
        raise PPOError(
            "This policy was trained with action masks, and without one it would choose illegal "
            "actions. Pass action_masks=, or action_masks=True if every action is allowed."
        )
    given = None if given is True else given
    if given is None and not layout.pointers:
        return policy, None
    if not layout.actions.segments:
        raise PPOError(
            f"action_masks cannot apply to {layout.actions.space}: it has no categories."
        )
    if layout.pointers:
        rows: list[Any] = (
            [None] * len(raw.features) if given is None else list(given) if batch else [given]
        )
        policy = policy.with_room_for(raw, 0 if given is None else max(map(len, rows)))
        masks = np.zeros((len(rows), policy.layout.actions.n_logits), bool)
        for row, mask in enumerate(rows):
            write_allowed(policy.layout, masks[row], mask, raw, row)
    else:
        masks = np.zeros((*batch, layout.actions.n_logits), bool)
        write_mask(masks, given, layout.actions)
        masks = masks.reshape(-1, layout.actions.n_logits)
    if fault := find_empty_mask(masks, policy.layout.actions):
        raise PPOError(f"Cannot predict: {fault[1]}.")
    return policy, torch.from_numpy(masks).to(policy.device)


def _read_states(policy: Policy, state: Any, episode_start: Any, rows: int) -> np.ndarray | None:
    """Return the user's hidden `state` as rows, with zeros in the rows where an episode starts.

    A `state` of None means all zeros. Returns None if the actor is not recurrent.
    """
    if not (size := policy.state_size and policy.actor.state_size):
        return None
    states = np.zeros((rows, size), np.float32)
    if state is not None:
        state = to_numpy(state)
        if state.size != states.size:
            raise PPOError(
                f"state has shape {state.shape}, but {rows} observation(s) need {states.shape}. "
                "Pass the state that predict last returned, or None."
            )
        states[:] = state.reshape(rows, size)
    if episode_start is not None:
        states[np.broadcast_to(to_numpy(episode_start).astype(bool), rows)] = 0
    return states
