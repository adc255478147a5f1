"""The same tests on mjlab and ManiSkill, and on their stand-ins.

The real packages are skipped unless they are installed, as `make test-simulators` does.
"""

import functools
import importlib
import runpy
import types

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_lightning import PPOModule
from tests.support import simulators
from tests.support.running import fit, fit_and_save, trainer, watch

LIMIT = 5


@pytest.fixture(params=["stand_in", "real_mjlab"])
def mjlab(request):
    """A maker of the environment, and the class of its wrapper for rsl_rl."""
    if request.param == "stand_in":
        return types.SimpleNamespace(make=simulators.Mjlab, wrap=simulators.RslRlWrapper)
    pytest.importorskip("mjlab.tasks")
    envs, rl, tasks = (
        importlib.import_module(f"mjlab.{name}") for name in ("envs", "rl", "tasks.registry")
    )

    def make(auto_reset=True):
        cfg = tasks.load_env_cfg("Mjlab-Cartpole-Balance")
        cfg.scene.num_envs, cfg.auto_reset = 4, auto_reset
        cfg.episode_length_s = (LIMIT - 0.5) * cfg.decimation * cfg.sim.mujoco.timestep
        return envs.ManagerBasedRlEnv(cfg, device="cpu")

    return types.SimpleNamespace(make=make, wrap=rl.RslRlVecEnvWrapper)


@pytest.fixture(params=["stand_in", "real_maniskill"])
def maniskill(request):
    """A maker of the environment as `gymnasium.make` gives it, and the class of its wrapper."""
    if request.param == "stand_in":
        return types.SimpleNamespace(
            make=lambda: simulators.ManiSkillTimeLimit(simulators.ManiSkillTask(num_envs=1)),
            wrap=simulators.ManiSkillVectorEnv,
        )
    pytest.importorskip("mani_skill.envs")
    wrappers = importlib.import_module("mani_skill.vector.wrappers.gymnasium")
    on_the_cpu = {"num_envs": 1, "sim_backend": "physx_cpu", "render_backend": "cpu"}
    make = functools.partial(gymnasium.make, "PickCube-v1", max_episode_steps=LIMIT, **on_the_cpu)
    return types.SimpleNamespace(make=make, wrap=wrappers.ManiSkillVectorEnv)


def idle(env):
    return torch.zeros(env.unwrapped.num_envs, *env.unwrapped.single_action_space.shape)


def test_mjlabs_own_environment_has_the_contract_that_the_adapter_expects(mjlab):
    env = mjlab.make()
    assert env.is_vector_env is True and env.unwrapped is env and env.max_episode_length == LIMIT
    assert not (hasattr(env, "spec") or hasattr(env, "num_actions") or env.cfg.is_finite_horizon)
    assert not isinstance(env.single_action_space, gymnasium.Space)
    assert (env.single_action_space.low, env.single_action_space.high) == (-np.inf, np.inf)
    assert (
        list(env.reset(seed=0)[0]) == [*env.single_observation_space.spaces] == ["actor", "critic"]
    )
    env.episode_length_buf = torch.tensor([0, 0, 0, LIMIT - 1])
    _, rewards, terminated, truncated, extras = env.step(idle(env))
    assert truncated.tolist() == [False, False, False, True] and not terminated.any()
    assert env.episode_length_buf.tolist() == [1, 1, 1, 0]
    assert [*extras] == ["log"] and extras["log"]["Episode_Termination/time_out"] == 1
    assert env.step(idle(env))[1].data_ptr() == rewards.data_ptr()


def test_without_autoreset_mjlab_resets_by_env_ids_and_ignores_options(mjlab):
    env = mjlab.make(auto_reset=False)
    env.reset(seed=0)
    for _ in range(LIMIT):
        env.step(idle(env))
    env.reset(env_ids=torch.tensor([1]))
    assert env.episode_length_buf.tolist() == [LIMIT, 0, LIMIT, LIMIT]
    env.reset(options={"reset_mask": torch.tensor([True, False, False, False])})
    assert not env.episode_length_buf.any()


def test_mjlabs_wrapper_follows_rsl_rls_protocol(mjlab):
    env = mjlab.wrap(mjlab.make())
    assert not hasattr(env, "is_vector_env") and env.num_actions == 1
    assert [*env.get_observations().keys()] == [*env.reset()[0].keys()] == ["actor", "critic"]
    env.episode_length_buf = torch.tensor([LIMIT, 0, 0, 0])
    _, _, dones, extras = env.step(idle(env))
    assert dones.dtype == torch.long and dones.tolist() == extras["time_outs"].tolist() == [
        1,
        0,
        0,
        0,
    ]


def test_maniskills_own_environment_is_a_batch_that_never_resets(maniskill):
    env = maniskill.make()
    assert not (isinstance(env, VectorEnv) or hasattr(env.unwrapped, "is_vector_env"))
    assert env.observation_space.shape == (1, *env.unwrapped.single_observation_space.shape)
    assert env.get_wrapper_attr("_max_episode_steps") == LIMIT
    env.reset(seed=0)
    for _ in range(LIMIT):
        *_, truncated, info = env.step(idle(env))
    assert truncated.tolist() == [True] and info["success"].tolist() == [False]
    assert env.unwrapped.elapsed_steps.tolist() == [LIMIT]
    env.reset(options={"env_idx": torch.tensor([0])})
    assert env.unwrapped.elapsed_steps.tolist() == [0]


@pytest.mark.parametrize("auto_reset", [True, False])
def test_maniskills_wrapper_declares_same_step_whether_or_not_it_resets(maniskill, auto_reset):
    env = maniskill.wrap(maniskill.make(), auto_reset=auto_reset)
    assert env.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
    env.reset(seed=0)
    for _ in range(LIMIT):
        *_, info = env.step(idle(env))
    assert ("final_observation" in info) == ("success" in info.get("final_info", {})) == auto_reset
    assert env.unwrapped.elapsed_steps.tolist() == [0 if auto_reset else LIMIT]


def trains_evaluates_resumes_and_exports(env):
    """With default settings, but for the sizes. Returns the module, and its metrics' last row."""
    settings = {"seed": 0, "n_steps": 16, "evaluation": {"every": 16, "n_episodes": 3}}
    first = PPOModule(env, total_timesteps=32, **settings)
    path = fit_and_save(first, "run")
    trainer().test(first, verbose=False)
    module = PPOModule.load_from_checkpoint(path, env=env, total_timesteps=first.env_steps + 1)
    row = watch(module, ckpt_path=path).metrics[-1]
    assert module.env_steps > first.env_steps
    assert row["rollout/ep_len_mean"] == row["eval/mean_ep_length"] == LIMIT
    assert module.evaluate(2).lengths == [LIMIT] * 2

    space = module.policy.layout.spaces.observation
    is_grouped = isinstance(space, gymnasium.spaces.Dict)
    batch = np.full((1, *(space["actor"] if is_grouped else space).shape), 0.01, np.float32)
    seen = {"actor": batch} if is_grouped else batch
    for name in ("policy.onnx", "policy.py"):
        module.export(name)
    session = onnxruntime.InferenceSession("policy.onnx")
    (only_input,) = session.get_inputs()
    expected = module.predict(seen)[0]
    assert session.run(None, {only_input.name: batch})[0] == pytest.approx(expected, abs=1e-5)
    assert runpy.run_path("policy.py")["predict"](seen)[0] == pytest.approx(expected, abs=1e-5)
    return module, row


@pytest.mark.parametrize("auto_reset", [True, False])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_mjlab_trains_evaluates_resumes_and_exports(mjlab, is_wrapped, auto_reset):
    env = mjlab.make(auto_reset=auto_reset)
    module, row = trains_evaluates_resumes_and_exports(mjlab.wrap(env) if is_wrapped else env)
    assert module.settings.network.actor_keys == ("actor",) and module.settings.update.bootstrap
    assert row["env/Episode_Termination/time_out"] > 0


@pytest.mark.parametrize("auto_reset", [True, False, None])
def test_maniskill_trains_evaluates_resumes_and_exports(maniskill, auto_reset):
    env = maniskill.make()
    env = env if auto_reset is None else maniskill.wrap(env, auto_reset=auto_reset)
    module, row = trains_evaluates_resumes_and_exports(env)
    assert row["rollout/success_rate"] == module.evaluate(1).success_rate == 0


def test_a_factory_of_mjlab_is_called_once_for_training_and_evaluation(mjlab):
    made = []

    def make():
        made.append(mjlab.make())
        return made[-1]

    fit(PPOModule(make, total_timesteps=64, n_steps=8, evaluation={"every": 32}))
    assert len(made) == 1
