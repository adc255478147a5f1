"""Batched simulators and devices, on stand-ins that follow each one's conventions."""

import types

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT
from tests.support.running import Spy, fit, small, watch, weights

COUNTS = Box(-np.inf, np.inf, (1,))


class Counting:
    """Two environments in tensors. Each counts to 3, and resets within that step."""

    num_envs, single_observation_space, single_action_space = 2, COUNTS, UNIT
    final_key = "final_obs"

    def show(self, counts):
        return counts

    def reset(self, *, seed=None, options=None):
        self._t = torch.zeros(2, 1)
        return self.show(self._t), {}

    def step(self, actions):
        assert (actions.dtype, actions.shape) == (torch.float32, (2, 1))
        final = self._t.add_(1).clone()
        over = final[:, 0] == 3
        self._t[over] = 0
        info = self.info(self.show(final), over) if over.any() else {}
        return self.show(self._t), torch.ones(2), over & False, over, info

    def info(self, final, over):
        return {"final_obs": final}


class Plain(Counting, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}


def episodes_are_whole(module):
    watcher = watch(module)
    rollout = watcher.rollouts[0]
    assert rollout.observations.features[:6, 0].tolist() == [0, 1, 2] * 2
    assert watcher.metrics[0]["rollout/ep_rew_mean"] == module.evaluate(2).mean_return == 3
    return rollout


class ManiSkill(Plain):
    def info(self, final, over):
        last = {"success": over, "episode": {"return": 3.0 * over}}
        return {"final_observation": final, "_final_observation": over, "final_info": last}


def test_maniskills_success_gives_the_success_rate():
    class HalfSucceed(ManiSkill):
        def info(self, final, over):
            return super().info(final, over) | {"final_info": {"success": torch.arange(2) == 0}}

    assert small(HalfSucceed()).evaluate(4).success_rate == 0.5


def test_maniskill_bootstraps_from_its_final_observation(engine):
    rollout = episodes_are_whole(small(ManiSkill(), engine=engine))
    assert rollout.observations.features[rollout.successor[2]] == 3


class IsaacLab(Counting, gymnasium.Env):
    is_vector_env, max_episode_length = True, 3
    single_observation_space = Dict(policy=COUNTS)
    observation_space, action_space = Dict(policy=Box(-np.inf, np.inf, (2, 1))), Box(-1, 1, (2, 1))

    def __init__(self, compute_final_obs=False):
        self._computes = compute_final_obs

    def show(self, counts):
        return {"policy": counts}

    def info(self, final, over):
        extras = {"episode": {"Episode_Reward/alive": torch.tensor(1.0)}, "time_outs": over}
        return extras | ({"final_obs": final} if self._computes else {})


def test_isaac_lab_bootstraps_from_its_final_observation_or_else_from_the_last_one_seen(engine):
    def isaac(**kwargs):
        return gymnasium.wrappers.OrderEnforcing(IsaacLab(**kwargs))

    episodes_are_whole(small(isaac(), engine=engine, update={"bootstrap": False}))
    rollout = episodes_are_whole(small(isaac(compute_final_obs=True), engine=engine))
    assert rollout.observations.features[rollout.successor[2]] == 3
    rollout = episodes_are_whole(small(isaac(), engine=engine))
    assert rollout.observations.features[rollout.successor[2]] == 2


def test_isaac_labs_critic_group_and_finite_horizon_are_obeyed():
    class Privileged(IsaacLab):
        single_observation_space = Dict(policy=COUNTS, critic=COUNTS)
        cfg = types.SimpleNamespace(is_finite_horizon=True)

        def show(self, counts):
            return {"policy": counts, "critic": counts}

    module = fit(small(Privileged(), cls=Spy, gamma=1, gae_lambda=1))
    plain, other = ({"policy": [1], "critic": [secret]} for secret in (0, 2))
    assert module.predict(plain) == module.predict(other)
    assert module.predict_value(plain) != module.predict_value(other)
    returns = (module.estimates[0] + module.values[0])[:3]
    assert (returns / returns[2]).tolist() == pytest.approx([3, 2, 1], rel=1e-4)
    assert small(Privileged(), update={"bootstrap": True}).settings.update.bootstrap


def test_a_final_observation_that_was_never_shown_is_not_made_up():
    (rollout, *_) = watch(small(IsaacLab(), update={"bootstrap": False})).rollouts
    with pytest.raises(PPOError, match="ended an episode is not known.*final_obs"):
        _ = rollout.next_inputs


def test_an_undeclared_autoreset_mode_must_show_or_be_declared():
    class Silent(Counting, VectorEnv):
        metadata = {}

    # Its final observations give it away.
    episodes_are_whole(small(Silent()))
    (env := Silent()).info = lambda *_: {}
    with pytest.raises(PPOError, match=r"Silent does not say when it resets.*metadata\["):
        fit(small(env, update={"bootstrap": False}))
    (env := Silent()).metadata = {"autoreset_mode": "SameStep"}
    env.info = lambda *_: {}
    episodes_are_whole(small(env, update={"bootstrap": False}))


class OnAGpu(torch.Tensor):
    """As far as a CPU can be one: it says that it is elsewhere, and NumPy cannot read it."""

    device = torch.device("cuda")

    def __array__(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


class Far(Plain):
    def show(self, counts):
        return counts.as_subclass(OnAGpu)

    def step(self, actions):
        assert isinstance(actions, OnAGpu)
        observations, *rest, info = super().step(actions)
        return observations, *(part.as_subclass(OnAGpu) for part in rest), info


def test_a_simulator_on_a_gpu_serves_a_policy_on_the_cpu(engine):
    far, near = (fit(small(env, engine=engine)) for env in (Far(), Plain()))
    torch.testing.assert_close(weights(far), weights(near))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_an_exported_float32_policy_holds_no_float64(env):
    PPOModule(env).export("policy.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load("policy.onnx")).graph
    kinds = {value.type.tensor_type.elem_type for value in graph.value_info}
    kinds |= {constant.data_type for constant in graph.initializer}
    assert onnx.TensorProto.FLOAT in kinds and onnx.TensorProto.DOUBLE not in kinds
