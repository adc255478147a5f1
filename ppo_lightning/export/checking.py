"""Checks that an exported file computes what `predict` does, before the file is written."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_lightning.envs.spaces.actions import ActionLayout
from ppo_lightning.errors import PPOError
from ppo_lightning.export.examples import Example, ExampleMaker
from ppo_lightning.export.runners import Runner
from ppo_lightning.policy.agents import AgentPolicy, policy_input
from ppo_lightning.policy.prediction import action_probabilities, predict

# The size of each example's sets. Neither is the size that a file was traced with.
_SET_SIZES = [7] + [3] * 31
# A relative perturbation of two float32 ulps. Its effect shows how far rounding is magnified.
_NUDGE = 2**-22


class Predictions(NamedTuple):
    """The actions, recurrent states and probabilities from a policy or an exported file.

    Each array has a row for each example.
    """

    env_actions: np.ndarray
    states: np.ndarray
    probabilities: np.ndarray


def check(agent_policy: AgentPolicy, run: Runner, path: Path) -> str | None:
    """Run the exported file on synthetic observations, and raise if it differs from `predict`.

    Return None if the file was checked, or the reason why the file itself could not be.
    """
    if (
        agent_policy.policy.device.type != "cpu"
        or agent_policy.policy.actor.log_std.dtype != torch.float32
    ):
        # The file is in float32, whatever the module is in.
        agent_policy = agent_policy._replace(
            policy=copy.deepcopy(agent_policy.policy).to("cpu", torch.float32)
        )
    examples, nudged = (
        [*map(ExampleMaker(agent_policy, by).make, _SET_SIZES)] for by in (0, _NUDGE)
    )
    try:
        expected = _predict(agent_policy, examples)
        near, again = _predict(agent_policy, nudged), _predict(agent_policy, examples)
    except Exception as error:
        # A network of the user's may rely on more than its space and the statistics describe.
        return f"predict fails on the observations that were made up to check it ({error})"
    if not all(np.isfinite(one).all() for one in (*expected, *near)):
        return "predict is not finite on the observations that were made up to check it"
    if fault := _find_difference(agent_policy.policy.layout.actions, again, expected, expected):
        raise PPOError(
            f"Cannot export to {path}: predict itself does not repeat, since {fault} from one call "
            "to the next. The networks must draw no noise, and keep state only in network.memory."
        )
    if agent_policy.policy.state_size:
        states = np.vstack([0 * expected.states[0], *expected.states[:-1]])
        examples = [one._replace(state=states[row]) for row, one in enumerate(examples)]
    advice = "Nothing was written. Try another format, or simplify your own network's forward."
    try:
        outputs, unchecked = run(examples)
        found = _read(agent_policy.policy.layout.actions, outputs, examples, expected)
    except Exception as error:
        raise PPOError(
            f"Cannot export to {path}: the file fails where predict works. {advice} It said: "
            f"{error!s:.300}"
        ) from error
    # C gives every number as a float.
    in_float32 = path.suffix == ".c"
    if fault := _find_difference(
        agent_policy.policy.layout.actions, found, expected, near, in_float32
    ):
        raise PPOError(
            f"Cannot export to {path}: the file computes another function than predict, since "
            f"{fault} on observations like those of training. {advice}"
        )
    return unchecked


def _predict(agent_policy: AgentPolicy, examples: Sequence[Example]) -> Predictions:
    """Run the policy on the examples as steps of one episode, for realistic hidden states."""
    actions, rows, state = agent_policy.policy.layout.actions, list[Any](), None
    for one in examples:
        given = *policy_input(agent_policy, one.observation), state, None, one.mask
        # In PyTorch, since a .py or a .c file comes from the same trace as NumPy would run.
        probabilities = (
            action_probabilities(*given, in_pytorch=True) if actions.segments else np.zeros(0)
        )
        action, state = predict(*given, None, in_pytorch=True)
        rows.append(
            (actions.env_actions_of(action, 1)[0], [] if state is None else state, probabilities)
        )
    return Predictions(*map(np.array, zip(*rows, strict=True)))


def _read(
    actions: ActionLayout,
    outputs: list[list[np.ndarray]],
    examples: Sequence[Example],
    like: Predictions,
) -> Predictions:
    """Arrange an exported file's raw outputs like the policy's, so that the two can be compared.

    A file that outputs no probabilities gets those of `like`.
    """
    found = Predictions(*map(np.copy, like))
    columns = np.r_[tuple(actions.columns[leaf] for leaf in actions.leaves)]
    for row, (arrays, example) in enumerate(zip(outputs, examples, strict=True)):
        numbers = np.concatenate([np.ravel(array) for array in arrays], dtype=float)
        ends = np.cumsum([actions.width, like.states.shape[1]])
        found.env_actions[row, columns], found.states[row], probabilities = np.split(numbers, ends)
        if len(probabilities):
            found.probabilities[row, example.categories] = probabilities
    return found


def _find_difference(
    actions: ActionLayout,
    found: Predictions,
    expected: Predictions,
    near: Predictions,
    in_float32: bool = False,
) -> str | None:
    """Describe the first difference that rounding cannot explain, or return None.

    `near` holds the predictions for slightly perturbed examples, which show how far rounding can
    move a result.
    """
    rounding = Predictions(*(8 * abs(a - b) for a, b in zip(near, expected, strict=True)))
    for name in "states", "probabilities":
        ours, theirs = getattr(found, name), getattr(expected, name)
        allowed = 1e-5 + 1e-3 * abs(theirs).max(initial=0) + getattr(rounding, name).max(initial=0)
        if not (error := abs(ours - theirs).max(initial=0)) <= allowed:
            return f"the {name} differ by {error:.2g}"
    (scale, offset), starts = actions.mapping[:2], np.cumsum([0, *actions.segments])
    for leaf, columns in actions.columns.items():
        ours, theirs = found.env_actions[:, columns], expected.env_actions[:, columns]
        error = abs(ours - theirs)
        if leaf in actions.categorical:
            # Either of two categories that are equally likely is right.
            valid = ours.clip(*actions.mapping[2:, columns])
            chosen, best = (
                np.take_along_axis(expected.probabilities, logits.astype(int), 1)
                for logits in (one - offset[columns] + starts[columns] for one in (valid, theirs))
            )
            agrees = (ours == valid) & (best - chosen <= 1e-5 * best + rounding.probabilities.max())
        else:
            size = abs(theirs - offset[columns]).max(0) + 0.01 * scale[columns]
            kinds = [leaf.space.dtype] * (leaf.space.dtype.kind == "f") + ["f"] * in_float32
            step = max((float(np.finfo(kind).eps) for kind in kinds), default=0) * abs(theirs)
            agrees = error <= 1e-3 * size + 2 * step + rounding.env_actions[:, columns].max(0)
            if leaf.space.dtype.kind != "f" and error.size and agrees.mean() > 0.9:
                # Now and then, an integer is rounded the other way.
                agrees |= error <= 1
        if not agrees.all():
            first = tuple(np.argwhere(~agrees)[0])
            return f"{leaf.name} is {ours[first]:.6g} in place of {theirs[first]:.6g}"
    return None
