import json

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch.utils._pytree import tree_leaves, tree_map

from ppo_lightning import PPOError
from tests.support.envs import UNIT, Bandit, Rules
from tests.support.processes import output_of, python
from tests.support.running import fit, small
from tests.support.spaces import samples, stack

SEEN = Dict(
    cell=Discrete(3, start=10),
    far=Box(990, 1010, (2, 2), np.float64),
    pair=Tuple([MultiDiscrete([2, 11], start=[0, 25]), MultiBinary(2)]),
    picture=Box(0, 255, (7, 7, 3), np.uint8),
    secret=UNIT,
)
DONE = Dict(
    amount=Box(np.array([-0.1, 0, 2]), np.array([0.1, np.inf, 2]), dtype=np.float64),
    kind=Discrete(3, start=10),
    other=MultiDiscrete([2, 11], start=[0, 25]),
)
INPUTS = {
    "observation.cell": "tensor(int64)",
    "observation.far": "tensor(double)",
    "observation.pair.0": "tensor(int64)",
    "observation.pair.1": "tensor(int8)",
    "observation.picture": "tensor(uint8)",
    "action_mask": "tensor(bool)",
    "state": "tensor(float)",
}


def everything():
    env = Bandit(SEEN, DONE, length=4)
    env.action_masks = lambda: np.ones(16, bool)
    return env


def trained(env, **settings):
    """With a last layer large enough that actions vary, and reach their bounds."""
    module = fit(small(env, **settings))
    module.actor.body[-1].weight.data *= 100
    return module


@pytest.mark.parametrize(("suffix", "memory"), [("onnx", "lstm"), ("onnx", "gru"), ("pt2", "lstm")])
def test_raw_observations_give_predicts_actions(suffix, memory):
    module = trained(everything, network={"memory": memory, "critic_only_keys": ["secret"]})
    module.export(path := f"policy.{suffix}")
    if suffix == "onnx":
        session = onnxruntime.InferenceSession(path)
        assert {given.name: given.type for given in session.get_inputs()} == INPUTS
        names = [output.name for output in session.get_outputs()]
        assert names == ["action.amount", "action.kind", "action.other", "next_state"]
    rng = np.random.default_rng(0)
    for rows in (1, 7):
        seen = stack(SEEN, samples(SEEN, rows))
        del seen["secret"]
        masks = rng.random((rows, 16)) < 0.5
        masks[:, [0, 4, 9]] = True
        state = rng.normal(size=(rows, module.actor.state_size)).astype(np.float32)
        if suffix == "onnx":
            found = session.run(
                None, dict(zip(INPUTS, tree_leaves((seen, masks, state)), strict=True))
            )
        else:
            inputs = tree_map(torch.from_numpy, (dict(seen), masks, state))
            found = [x.numpy() for x in tree_leaves(torch.export.load(path).module()(*inputs))]
        expected = tree_leaves(module.predict(seen, state, action_masks=masks))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for action in zip(*found[:3], strict=True):
            assert DONE.contains(dict(zip(DONE, action, strict=True)))


@pytest.mark.parametrize("convention", ["info", "observation"])
def test_an_exported_policy_makes_no_illegal_move(convention):
    trained(lambda: Rules(convention)).export("policy.onnx")
    session, env = onnxruntime.InferenceSession("policy.onnx"), Rules(convention)
    for seed in range(30):
        seen, _ = env.reset(seed=seed)
        if convention == "info":
            inputs = {"observation": seen[None], "action_mask": env.legal[None] > 0}
        else:
            inputs = {f"observation.{key}": value[None] for key, value in seen.items()}
        assert env.legal[session.run(["action"], inputs)[0][0]]


PLAYER = """
import json, sys
sys.modules["torch"] = None
import gymnasium, onnxruntime
session, env, played = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make(sys.argv[1]), []
for seed in range(3):
    (seen, _), done = env.reset(seed=seed), False
    while not done:
        action = session.run(["action"], {"observation": seen[None]})[0][0]
        played.append([seen.tolist(), action.tolist()])
        seen, _, terminated, truncated, _ = env.step(action)
        done = terminated or truncated
print(json.dumps(played))
"""


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Hopper-v5"])
def test_onnxruntime_plays_whole_episodes_without_torch(env):
    module = fit(small(env, total_timesteps=2000, learning_rate=3e-3))
    module.export("policy.onnx")
    played = json.loads(output_of(python("-c", PLAYER, env)).splitlines()[-1])
    observations, actions = map(np.array, zip(*played, strict=True))
    assert len(np.unique(actions)) > 1
    assert gymnasium.make(env).action_space.shape == actions.shape[1:]
    np.testing.assert_allclose(actions, module.predict(observations)[0], rtol=0, atol=1e-5)


def test_an_unknown_format_is_refused():
    with pytest.raises(PPOError, match="must end in .onnx, .pt2, .py or .c"):
        small().export("policy.zip")
