"""The NumPy file and the C file."""

import ctypes
import pickle
import resource
import runpy
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn
from torch.utils._pytree import tree_leaves

from ppo_lightning import PPOError
from ppo_lightning.run.evaluator import PolicyEvaluator
from tests.export.test_export import DONE, SEEN, trained
from tests.support.envs import Bandit, Rules
from tests.support.graphs import compiled
from tests.support.processes import in_new_process, output_of, python
from tests.support.running import small
from tests.support.spaces import random_space, samples, stack

COUNT = 1000
WITHOUT_TORCH = """
import pickle, sys
sys.modules.update(dict.fromkeys(["torch", "gymnasium", "lightning", "ppo_lightning"]))
import policy
state, found = None, []
for observation, masks in pickle.load(open("given.pkl", "rb")):
    action, state = policy.predict(observation, state, masks)
    found.append((action, state))
pickle.dump(found, open("found.pkl", "wb"))
"""


def flat(value):
    return np.concatenate([np.ravel(leaf) for leaf in tree_leaves(value)]).astype(np.float32)


def masked(observation_space):
    def make():
        env = Bandit(observation_space, DONE, length=4)
        env.action_masks = lambda: np.ones(16, bool)
        return env

    return make


def some_masks(*batch):
    masks = np.random.default_rng(0).random((*batch, 16)) < 0.6
    masks[..., [1, 4, 9]] = True
    return masks


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_the_numpy_file_agrees_with_predict_without_torch(memory):
    module = trained(masked(SEEN), network={"memory": memory, "critic_only_keys": ["secret"]})
    module.export("policy.py")
    drawn = samples(SEEN, COUNT)
    batches = [stack(SEEN, drawn[step::4]) for step in range(4)]
    given = [
        ({k: v for k, v in b.items() if k != "secret"}, m)
        for b, m in zip(batches, some_masks(4, COUNT // 4), strict=True)
    ]
    Path("given.pkl").write_bytes(pickle.dumps(given))
    output_of(python("-c", WITHOUT_TORCH, with_tests=False))
    state = None
    for (seen, masks), found in zip(
        given, pickle.loads(Path("found.pkl").read_bytes()), strict=True
    ):
        action, state = module.predict(seen, state, action_masks=masks)
        for ours, theirs in zip(tree_leaves((action, state)), tree_leaves(found), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-4)
            assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)


@pytest.mark.parametrize("seed", range(6))
def test_random_spaces_give_predicts_actions_in_both_files(seed):
    rng = np.random.default_rng(seed)
    seen, done = random_space(rng), random_space(rng)
    module = small(lambda: Bandit(seen, done), network={"activation": ["tanh", "relu"][seed % 2]})
    module.actor.body[-1].weight.data *= 100
    module.export("policy.py")
    predict, in_c = runpy.run_path("policy.py")["predict"], compiled(module)
    for observation in samples(seen, 20):
        expected, _ = module.predict(observation)
        action, state = predict(observation)
        assert done.contains(action) and state is None
        in_c(flat(observation), written := np.zeros_like(flat(expected)))
        np.testing.assert_allclose([flat(action), written], [flat(expected)] * 2, atol=2e-3)


def test_the_c_file_agrees_with_predict_on_pendulum():
    module = trained("Pendulum-v1")
    seen = np.random.default_rng(0).normal(0, 3, (COUNT, 3)).astype(np.float32)
    in_c, actions = compiled(module), np.zeros((COUNT, 1), np.float32)
    for observation, action in zip(seen, actions, strict=True):
        in_c(observation, action)
    np.testing.assert_allclose(actions, module.predict(seen)[0], atol=1e-5)
    assert len(np.unique(actions)) > 100 and abs(actions).max() == 2
    source = Path("policy.c").read_text()
    assert "int policy_predict(const float *observation, float *action)" in source
    assert source.count("#include") == 1 and "alloc" not in source


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_the_c_file_has_masks_and_memory_and_keeps_keys_as_text(memory):
    space = Dict({"*/ é ??/\n": Box(990, 1010, (2, 2)), "cell": Discrete(3, start=-1)})
    module = trained(masked(space), network={"memory": memory})
    in_c, state = compiled(module), None
    own, action = np.zeros(module.actor.state_size, np.float32), np.zeros(6, np.float32)
    for observation, masks in zip(samples(space, COUNT), some_masks(COUNT), strict=True):
        expected, state = module.predict(observation, state, action_masks=masks)
        in_c(flat(observation), action, masks, own)
        np.testing.assert_allclose(action, flat(expected), atol=1e-4)
    np.testing.assert_allclose(own, state, atol=1e-4)


def test_the_files_give_the_probabilities_that_training_uses():
    module, seen = trained(lambda: Rules("info")), np.float32([0.3])
    mask = np.array([1, 0, 1, 1, 0, 0], bool)
    legal = np.flatnonzero(mask)
    outputs = module.evaluate_actions(np.stack([seen] * 3), legal, np.stack([mask] * 3))
    expected, in_c = np.zeros(6), np.full(6, -1, np.float32)
    expected[legal] = outputs.log_probs.detach().exp()
    compiled(module, probabilities=True)(seen, np.zeros(1, np.float32), mask, in_c)
    module.export("policy.py")
    in_numpy = runpy.run_path("policy.py")["action_probabilities"](seen, action_masks=mask)
    for found in in_c, in_numpy, module.action_probabilities(seen, action_masks=mask):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 36, 40), (2, 40, 36, 3)])
def test_pictures_go_to_numpy(shape):
    space = Box(0, 255, shape, np.uint8)
    module = small(lambda: Bandit(space))
    module.export("policy.py")
    seen = stack(space, samples(space, 3))
    found = runpy.run_path("policy.py")["predict"](seen)[0]
    np.testing.assert_allclose(found, module.predict(seen)[0], atol=1e-6)


def test_the_numpy_file_reads_the_newest_mask_and_refuses_bad_input():
    module = small(lambda: Rules("observation"), env_options={"frame_stack": 2})
    module.export("policy.py")
    predict = runpy.run_path("policy.py")["predict"]
    seen = {"x": np.zeros((2, 1)), "action_mask": np.eye(6)[[1, 4]]}
    assert predict(seen) == (4, None)
    for change, message in [
        ({"x": np.zeros((2, 2))}, "has shape"),
        ({"x": np.full((2, 1), np.nan)}, "not finite"),
        ({"action_mask": np.zeros((2, 6))}, "all false"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict(seen | change)


class Echo(nn.Module):
    state_size = 4

    def __init__(self, width):
        super().__init__()

    def forward(self, features, state):
        return state, features


def test_what_cannot_be_written_is_named():
    hooked = small()
    hooked.actor.body.register_forward_hook(lambda *_: None)
    for module, message in [
        (small(network={"actor": nn.Sequential(nn.Linear(4, 2), nn.Hardswish())}), "hardswish"),
        (small(network={"memory": Echo}), "network.memory is your own"),
        (hooked, "forward hooks"),
    ]:
        with pytest.raises(PPOError, match=message):
            module.export("policy.py")
    assert not Path("policy.py").exists()


@pytest.mark.parametrize(
    ("seen", "done"),
    [
        (Box(0, 1), Discrete(4, start=20_000_001)),
        (Discrete(4, start=20_000_001), Discrete(2)),
        (Box(0, 1), Box(1e9, 1e9 + 2, dtype=np.float64)),
    ],
)
def test_c_refuses_what_float_would_round(seen, done):
    module = small(lambda: Bandit(seen, done))
    with pytest.raises(PPOError, match="works in float.*export to .py"):
        module.export("policy.c")
    module.export("policy.py")
    found, _ = runpy.run_path("policy.py")["predict"](observation := seen.sample())
    assert found == pytest.approx(module.predict(observation)[0], abs=1e-4, rel=0)


def test_the_c_files_of_two_agents_link_together():
    from mpe2.simple_speaker_listener_v4 import parallel_env

    module, agents = small(parallel_env), {"speaker_0": 3, "listener_0": 11}
    for agent in agents:
        module.export(f"{agent}.c", agent=agent)
    files = [f"{agent}.c" for agent in agents]
    subprocess.run(["cc", "-shared", "-fPIC", *files, "-o", "both.so", "-lm"], check=True)
    for agent, width in agents.items():
        seen, action = np.linspace(-1, 1, width, dtype=np.float32), np.full(1, -1, np.float32)
        function = ctypes.CDLL(str(Path("both.so").resolve()))[f"policy_predict_{agent}"]
        function(*(ctypes.c_void_p(array.ctypes.data) for array in (seen, action)))
        assert action[0] == module.predict(seen, agent=agent)[0]


def test_keys_that_are_tuples_stay_tuples():
    space = Dict({(0, "a"): Box(0, 1), (1, "b"): Discrete(3)})
    (module := small(lambda: Bandit(space, space))).export("policy.py")
    found, _ = runpy.run_path("policy.py")["predict"](observation := space.sample())
    torch.testing.assert_close(found, module.predict(observation)[0])


@pytest.mark.parametrize("ending", [".py", ".c", ".pt2", ".onnx"])
def test_weights_that_are_not_finite_are_not_exported(ending):
    (module := small()).actor.body[0].weight.data[0, 0] = np.nan
    with pytest.raises(PPOError, match="not finite, as body.0.weight is"):
        module.export(f"policy{ending}")


def write_on_a_full_disk(name):
    module = small()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    if name.endswith((".gif", ".mp4")):
        PolicyEvaluator(module.live_run).record([module.policy], Path(name), 1)
    module.export(name)


@pytest.mark.parametrize("ending", [".py", ".c", ".pt2", ".onnx", ".gif", ".mp4"])
def test_a_full_disk_leaves_the_earlier_file(ending):
    (path := Path(f"policy{ending}")).write_text("earlier")
    with pytest.raises(PPOError, match="(Cannot|could not) write"):
        in_new_process(write_on_a_full_disk, path.name)
    assert path.read_text() == "earlier" and not list(Path().glob(".*.partial"))
