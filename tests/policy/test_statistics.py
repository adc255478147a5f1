"""Statistics at both ends: no variance, tiny rewards, huge offsets, indices, frozen groups."""

import runpy

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Counter
from tests.support.running import fit, fit_and_save, learn, small, watch

ANYTHING = Box(-np.inf, np.inf, (1,), np.float64)


class Threshold(gymnasium.Env):
    """Say whether `offset` + `unit` u has u above 0. `reward` gives the reward's size at a step."""

    action_space = Discrete(2)

    def __init__(self, offset=0.0, unit=1.0, reward=lambda step: 1.0, space=ANYTHING):
        self.observation_space, self._reward = space, reward
        self._offset, self._unit, self._steps = offset, unit, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._u = self.np_random.uniform(-1, 1, 1)
        return self._offset + self._unit * self._u, {}

    def step(self, action):
        self._steps += 1
        reward = self._reward(self._steps) * (action == (self._u[0] > 0))
        return self._offset + self._unit * self._u, reward, True, False, {}


SIDES = np.array([[-0.9], [-0.3], [0.3], [0.9]])


@pytest.mark.parametrize(
    ("offset", "unit", "space"),
    [(1.7e9, 1, ANYTHING), (1.7e9, 1, Box(-np.inf, np.inf, (1,))), (0, 1e-9, ANYTHING)],
)
def test_a_feature_is_learned_whatever_its_offset_and_unit(offset, unit, space, engine):
    module = learn(lambda: Threshold(offset, unit, space=space), 3000, engine=engine)
    assert module.predict(offset + unit * SIDES)[0].tolist() == [0, 0, 1, 1]
    assert module.evaluate(20).mean_return > 0.85


def test_an_export_centres_before_it_casts_or_refuses():
    module, seen = learn(lambda: Threshold(1.7e9), 3000), 1.7e9 + SIDES
    for name in "policy.py", "policy.onnx":
        module.export(name)
    assert runpy.run_path("policy.py")["predict"](seen)[0].tolist() == [0, 0, 1, 1]
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": seen})
    assert actions.tolist() == [0, 0, 1, 1]
    with pytest.raises(PPOError, match="float, which cannot tell the values of observation"):
        module.export("policy.c")


@pytest.mark.parametrize(("offset", "dtype"), [(0, torch.float32), (1.7e9, torch.float64)])
def test_a_rollout_has_float64_only_where_it_needs_it(offset, dtype):
    watcher = watch(
        small(lambda: Threshold(offset), n_epochs=1, batch_size=None, total_timesteps=256)
    )
    assert watcher.rollouts[1].observations.features.dtype == dtype
    # Acting and updating sum in different orders, which float32 rounds differently.
    assert watcher.metrics[1]["train/approx_kl"] < 1e-8
    if dtype == torch.float64:
        with pytest.raises(PPOError, match="MPS has no float64"):
            watcher.rollouts[1].to(torch.device("mps"))


@pytest.mark.parametrize("tiny", [1e-30, 1e-42, 1e-57, 1e-200])
def test_tiny_first_rewards_are_survived(tiny, engine):
    env = lambda: Threshold(reward=lambda step: tiny if step <= 16 else 1.0)  # noqa: E731
    assert learn(env, 3000, engine=engine).predict(SIDES)[0].tolist() == [0, 0, 1, 1]


def test_tiny_rewards_are_learned_from():
    module = learn(lambda: Threshold(reward=lambda step: 1e-57), 3000)
    assert module.predict(SIDES)[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("constant", [0.0, 0.1, 5e6])
def test_a_feature_that_never_varied_has_no_effect(constant):
    space = Box(np.array([-1, constant]), np.array([1, constant]), dtype=np.float64)
    module = fit(small(lambda: Bandit(space), total_timesteps=384))
    seen = [0.5, constant], [0.5, constant + 0.001], [0.4, constant]
    actions = [module.predict(one)[0] for one in seen]
    assert actions[0] == actions[1] != actions[2]


class Lookup(nn.Module):
    seen = []

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)

    def forward(self, observation):
        self.seen.append(observation)
        return self.table(observation["item"].long().clamp(0, 49))


def items():
    return Bandit(Dict(item=Box(0, 49, (2,), np.int64), price=Box(100, 200, (1,))))


def shown(module):
    module.predict({"item": [7, 49], "price": [150.0]})
    return Lookup.seen[-1]["item"][0].tolist(), Lookup.seen[-1]["price"].item()


def test_indices_arrive_whole_unless_they_are_named():
    def run(keys):
        return shown(
            fit(small(items, network={"encoder": Lookup}, normalize={"observations": keys}))
        )

    (indices, price), (named, raw) = run(True), run(["item"])
    assert indices == [7, 49] and abs(price) < 1
    assert -2 < named[0] < 0 < named[1] < 2 and raw == 150
    with pytest.raises(PPOError, match="normalize.observations names 'prize'.*item, price"):
        run(["prize"])


def test_the_built_in_networks_get_integers_standardised():
    rollout = watch(small(items, total_timesteps=256)).rollouts[1]
    assert rollout.inputs["item"].abs().max() < 3


def test_a_policy_that_learned_from_standardised_integers_keeps_them():
    path = fit_and_save(small(items, network={"encoder": Lookup}), ".")
    checkpoint = torch.load(path)
    name = "policy.observation_statistics._extra_state"
    # As format 3 stored it: a count, three means and three variances.
    checkpoint["state_dict"][name] = torch.tensor([9, 5, 5, 0, 4, 4, 1.0]).double()
    checkpoint["ppo_lightning"]["format_version"] = 3
    torch.save(checkpoint, path)
    resumed = fit(small(items, network={"encoder": Lookup}), ckpt_path=path)
    assert shown(resumed)[0] == pytest.approx([1, 10])


def test_an_earlier_formats_faint_feature_keeps_its_scale():
    path = fit_and_save(small(Counter), ".")
    checkpoint = torch.load(path)
    name = "policy.observation_statistics._extra_state"
    checkpoint["state_dict"][name] = torch.tensor([9, 0, 1e-8], dtype=torch.float64)
    checkpoint["ppo_lightning"]["format_version"] = 3
    torch.save(checkpoint, path)
    statistics = PPOModule.load_from_checkpoint(path).policy.observation_statistics
    assert statistics(torch.tensor([[1e-4]])).item() == pytest.approx(1e-4 / (2e-8) ** 0.5)


def test_a_frozen_group_stays_the_same_function():
    from mpe2.simple_spread_v4 import parallel_env

    groups = {"us": ["agent_0"], "foe": ["agent_1", "agent_2"]}
    options = {"kwargs": {"continuous_actions": True}}
    network = {"max_std": 0.1}
    module = small(
        parallel_env, agents={"groups": groups}, env_options=options, network=network, n_steps=8
    )
    foe = module.group_policies["foe"].requires_grad_(False)
    before = {name: value.clone() for name, value in foe.state_dict().items()}
    fit(module)
    torch.testing.assert_close(foe.state_dict(), before, rtol=0, atol=0)
    assert module.group_policies["us"].observation_statistics.moments.samples > 0


def pushing(bound):
    return lambda: Bandit(UNIT, Box(-bound, bound, (1,)), lambda _, action: -abs(action[0] - 0.5))


@pytest.mark.parametrize("bound", [99_999, 1e6, 1e12])
def test_bounds_that_may_stand_for_none_need_a_choice(bound):
    with pytest.raises(PPOError, match="may stand for no bound.*rescale_actions to false"):
        fit(small(pushing(bound)))
    assert fit(small(pushing(bound), network={"rescale_actions": True})).env_steps == 128


def test_either_kind_of_large_bound_is_learned():
    module = learn(pushing(1e6), 3000, network={"rescale_actions": False})
    assert module.predict([0.0])[0] == pytest.approx(0.5, abs=0.15)
    raw = lambda: Bandit(UNIT, Box(-5e3, 5e3, (1,)), lambda _, a: -abs(a[0] - 2500))  # noqa: E731
    assert learn(raw, 3000).predict([0.0])[0] == pytest.approx(2500, abs=750)
