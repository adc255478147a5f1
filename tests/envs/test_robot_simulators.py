"""What robot simulators need: groups, cameras, logs, staggering, successes and NaNs."""

import contextlib
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit
from tests.support.running import Spy, fit, fit_and_save, small, trainer, watch, weights
from tests.support.simulators import (
    ManiSkillTask,
    ManiSkillTimeLimit,
    ManiSkillVectorEnv,
    Mjlab,
    OwnBox,
    RslRlEnv,
    RslRlWrapper,
)

IN_PHASE = {"env_options": {"stagger": False}}


def ages(rollout, n_envs=4):
    """The step counts that the simulator showed, as [environments, steps]."""
    return rollout.observations.features[: rollout.n_samples, 0].view(n_envs, -1)


def test_rsl_rls_bare_protocol_trains_and_is_evaluated_on_whole_episodes(engine):
    module = small(RslRlEnv(Mjlab()), engine=engine, evaluation={"every": 128}, total_timesteps=256)
    rows = watch(module).metrics
    assert [row["rollout/ep_rew_mean"] for row in rows] == [5, 5]
    assert rows[-1]["eval/mean_reward"] == 5 and module.evaluate(6).lengths == [5] * 6


def test_a_simulator_that_can_neither_reset_nor_time_out_says_so():
    (simulator := Mjlab(limit=10**6)).episode_length_buf += 1
    (env := RslRlEnv(simulator)).max_episode_length = 5
    with pytest.raises(PPOError, match="RslRlEnv has no reset method, and does not end"):
        small(env).evaluate()


def test_a_time_out_bootstraps_from_the_last_observation_seen_and_a_fall_does_not(engine):
    class FirstFalls(Mjlab):
        def falls(self):
            return (self.episode_length_buf == 2) & (torch.arange(4) == 0)

    settings = {"gamma": 0.5, "gae_lambda": 0, "normalize": {"rewards": False}, "n_steps": 5}
    module = small(RslRlEnv(FirstFalls()), Spy, engine=engine, **settings | IN_PHASE)
    fit(module, max_epochs=1)
    advantages, values = (found[0].view(4, 5) for found in (module.estimates, module.values))
    assert advantages[0, 1] == pytest.approx(1 - values[0, 1])
    assert advantages[1, 4] == pytest.approx(1 + 0.5 * values[1, 4] - values[1, 4])


@pytest.mark.parametrize(
    "groups", [("actor", "critic"), ("policy", "critic"), ("state", "privileged_state")]
)
@pytest.mark.parametrize("wrap", [lambda env: env, RslRlEnv])
def test_the_actor_sees_only_its_own_group(groups, wrap):
    module, (own, privileged) = fit(small(wrap(Mjlab(groups=groups)))), groups
    plain, other = ({own: [1, 1], privileged: [secret, secret]} for secret in (0, 2))
    assert module.predict(plain) == module.predict(other) == module.predict({own: [1, 1]})
    assert module.predict_value(plain) != module.predict_value(other)


@pytest.mark.parametrize("groups", [("policy", "privileged"), ("proprio",), ("actor", "policy")])
def test_groups_whose_names_do_not_decide_are_asked_about(groups):
    with pytest.raises(PPOError, match=f"groups {', '.join(groups)}, and .* network.actor_keys"):
        fit(small(Mjlab(groups=groups)))
    module = fit(small(Mjlab(groups=groups), network={"actor_keys": groups[:1]}))
    assert [leaf.key for leaf in module.policy.layout.observations.public] == [groups[0]]


def test_actor_keys_must_name_what_is_observed():
    with pytest.raises(PPOError, match="network.actor_keys names 'actr', but .* actor, critic"):
        small(Mjlab(), network={"actor_keys": ["actr"]})


def as_format_4(path):
    """Rewrite a checkpoint as the last release would have stored it, without the newer settings."""
    checkpoint = torch.load(path)
    for name in ("actor_keys", "cameras"):
        del checkpoint["hyper_parameters"]["network"][name]
    run = checkpoint["ppo_lightning"]["run"]
    run["bookmarks"], checkpoint["ppo_lightning"]["format_version"] = run.pop("collector_states"), 4
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize("groups", [("actor", "critic"), ("policy", "privileged")])
def test_an_earlier_run_whose_actor_saw_every_group_resumes_as_it_was(groups):
    earlier = small(Mjlab(groups=groups), network={"critic_only_keys": []})
    path = as_format_4(fit_and_save(earlier, "run"))
    resumed = fit(small(Mjlab(groups=groups), total_timesteps=256), ckpt_path=path)
    assert resumed.env_steps == 256 and len(resumed.policy.layout.observations.public) == 2


def camera(scale=1.0, shape=(40, 40, 3)):
    env = Bandit(Box(0, scale, shape), UNIT)
    env = gymnasium.wrappers.TransformObservation(env, np.copy, Box(-np.inf, np.inf, shape))
    return env


@pytest.mark.parametrize("shape", [(100, 100, 3), (3, 96, 96), (1, 16, 16)])
def test_a_camera_without_bounds_gets_a_cnn_that_ignores_its_units(shape):
    module = fit(small(lambda: camera(shape=shape), n_steps=4, total_timesteps=16, learning_rate=0))
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in module.actor.modules())
    picture = np.random.default_rng(0).random(shape, np.float32)
    values = [module.predict_value(picture * unit) for unit in (1, 255)]
    assert values[0] == pytest.approx(values[1], rel=1e-3) != module.predict_value(1 - picture)


def test_a_simulators_camera_group_trains_and_exports():
    class Seeing(Mjlab):
        def observe(self):
            return super().observe() | {"depth": torch.rand(4, 1, 36, 36)}

    (env := Seeing()).single_observation_space.spaces["depth"] = OwnBox((1, 36, 36))
    module = fit(
        small(env, n_steps=4, total_timesteps=16, network={"actor_keys": ["actor", "depth"]})
    )
    module.export("policy.pt2")
    assert [leaf.key for leaf in module.policy.layout.observations.images] == ["depth"]


def test_an_earlier_run_that_read_a_camera_as_numbers_acts_the_same_and_resumes():
    settings = {"n_steps": 4, "total_timesteps": 16}
    earlier = small(camera, network={"cameras": False}, **settings)
    path, picture = as_format_4(fit_and_save(earlier, "run")), np.ones((40, 40, 3), np.float32)
    loaded = PPOModule.load_from_checkpoint(path, env=camera)
    assert loaded.predict(picture) == earlier.predict(picture)
    assert fit(small(camera, **settings | {"total_timesteps": 32}), ckpt_path=path).env_steps == 32


def test_episodes_start_at_random_points_and_only_whole_ones_are_reported():
    watcher = watch(small(RslRlWrapper(Mjlab(limit=8))))
    (rollout,), (row,) = watcher.rollouts, watcher.metrics
    assert sorted(rollout.truncated.view(4, -1).int().argmax(1).tolist()) == [1, 3, 5, 7]
    assert row["rollout/ep_len_mean"] == row["rollout/ep_rew_mean"] == 8


def test_the_time_that_is_left_counts_from_the_point_at_which_an_episode_started():
    module = PPOModule(Mjlab(limit=8, is_finite_horizon=True), n_steps=16, total_timesteps=64)
    (rollout,) = watch(module).rollouts
    assert module.live_run.state.episode_lengths == {0: [8, 8]}
    # From its second step on, an observation shows the clock that staggering has set.
    later = rollout.value_scales[:, 0].view(4, -1)[:, 1:]
    assert (
        len(
            set(zip(ages(rollout)[:, 1:].flatten().tolist(), later.flatten().tolist(), strict=True))
        )
        == 8
    )


def test_a_simulators_logs_are_averaged_over_the_rollout():
    class Logging(Mjlab):
        def step(self, actions):
            *results, extras = super().step(actions)
            clock = self.episode_length_buf
            extras["log"] |= {
                "/age": clock.float(),
                "name": "text",
                "none": clock[:0],
                "bad": math.nan,
            }
            return *results, extras | {"episode": {"reward/alive": 0.25}}

    (row,) = watch(small(Logging(limit=4), **IN_PHASE)).metrics
    assert {key: value for key, value in row.items() if key.startswith("env/")} == {
        "env/Episode_Termination/time_out": 1,
        "env/age": 1.5,
        "env/reward/alive": 0.25,
    }


def test_a_step_that_runs_a_network_builds_no_graph_and_survives_a_test():
    class Actuated(Mjlab):
        motor = torch.nn.Linear(1, 1)

        def step(self, actions):
            self._place = self._place + self.motor(actions)[:, 0]
            return super().step(actions)

    module = fit(small(env := Actuated()))
    trainer().test(module, verbose=False)
    assert module.evaluate(1).lengths == [5]
    assert env._place.grad_fn is None and not env._place.is_inference()


def test_a_simulator_that_allows_one_instance_is_evaluated_in_it():
    class Alone(Mjlab):
        is_open = False

        def __init__(self):
            assert not Alone.is_open, "Simulation context already exists."
            super().__init__()
            Alone.is_open = True

        def close(self):
            Alone.is_open = False

    module = small(Alone, total_timesteps=256, evaluation={"every": 128})
    assert watch(module).series("eval/mean_reward") == [5, 5]
    assert module.evaluate().mean_return == 5


def test_the_factory_gets_the_processs_device():
    devices = []

    def make(place):
        devices.append(place)
        return Mjlab(device=place)

    fit(small(make, env_options={"device_key": "place"})).evaluate()
    assert devices == ["cpu", "cpu"]
    with pytest.raises(PPOError, match="kwargs holds 'place', which is the device_key"):
        small(make, env_options={"device_key": "place", "kwargs": {"place": "cpu"}})


@pytest.mark.parametrize(
    ("pay", "paid"),
    # At gamma 0.5, the steps to come are worth as much as one more.
    [((0.6, 1.0), 1.2 + 1.2), ((0.1, 1.0), 1 + 0.2), ((0.0, 1.0), 1), ((-1.0, 5.0), 5)],
)
def test_a_success_is_paid_for_the_steps_to_come_only_where_hovering_pays(pay, paid, engine):
    env = ManiSkillTimeLimit(ManiSkillTask(goal=0.1, pay=pay))
    module = small(env, Spy, engine=engine, gamma=0.5, normalize={"rewards": False})
    (rollout,) = watch(module).rollouts
    returns = (module.estimates[0] + module.values[0])[rollout.terminated]
    assert len(returns) > 5 and returns == pytest.approx(paid, abs=1e-6)
    assert rollout.rewards[rollout.terminated].unique() == pay[1]


@pytest.mark.parametrize("bootstrap", [True, False])
def test_a_policy_learns_to_succeed_although_hovering_would_earn_more(bootstrap):
    def trained(**update):
        task = ManiSkillTask(num_envs=16, goal=0.5, pay=(0.6, 1.0))
        env, update = (
            ManiSkillVectorEnv(ManiSkillTimeLimit(task, 20)),
            update | {"bootstrap": bootstrap},
        )
        module = PPOModule(
            env, total_timesteps=12_000, seed=0, update=update, evaluation={"every": 1000}
        )
        return fit_and_save(module, f"run_{len(update)}").with_name("best.ckpt"), module, env

    best, module, env = trained()
    assert module.evaluate().success_rate == 1
    assert PPOModule.load_from_checkpoint(best, env=env).evaluate().success_rate == 1
    assert trained(absorbing_success=False)[1].evaluate().success_rate == 0


class Exploding(Mjlab):
    """At the run's third step, these environments' state turns to NaN, until they are reset."""

    def __init__(self, envs, field="observation", **kwargs):
        super().__init__(**kwargs)
        self._envs, self._field, self._steps = envs, field, 0

    def step(self, actions):
        self._steps += 1
        if self._steps == 3 and self._field == "observation":
            self._place[self._envs] = math.nan
        observations, rewards, *rest = super().step(actions)
        if self._steps == 3 and self._field == "reward":
            rewards[self._envs] = math.inf
        return observations, rewards, *rest


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_one_nan_among_4096_environments_costs_one_episode(field, engine, caplog):
    def module(max_restarts):
        options = {"env_options": {"stagger": False, "max_restarts": max_restarts}}
        env = Exploding([1234], field, num_envs=4096)
        return small(env, n_steps=10, batch_size=None, n_epochs=1, engine=engine, **options)

    with pytest.raises(PPOError, match=f"At step 3 of environment 1234, .*{field}.* (nan|inf)"):
        fit(module(0))
    watcher = watch(allowed := module(1))
    # Its first two steps are trained on, and the other three of that episode are lost.
    assert allowed.env_steps == 4096 * 10 - 3 and allowed.live_run.state.episodes == 4096 * 2 - 1
    assert watcher.metrics[0]["rollout/restarts"] == 1 and weights(allowed).isfinite().all()
    assert watcher.rollouts[0].lengths[2 * 1234 :][:2].tolist() == [2, 5]
    assert "At step 3 of environment 1234, an observation or a reward" in caplog.text


@pytest.mark.parametrize("allowed", [3, 4])
def test_a_batch_with_a_nan_in_every_environment_starts_over_if_that_many_are_allowed(allowed):
    options = {"stagger": False, "max_restarts": allowed}
    module = small(Exploding(slice(None), limit=10**6), env_options=options)
    refusal = pytest.raises(PPOError, match="has used all 3 of env_options.max_restarts")
    with refusal if allowed == 3 else contextlib.nullcontext():
        assert [rollout.n_samples for rollout in watch(module).rollouts] == [8, 128]


@pytest.mark.parametrize("activation", ["elu", "silu"])
def test_the_fields_activations_agree_between_the_engines_and_export(activation):
    fused, autograd = (
        fit(small(Mjlab(), engine=engine, network={"activation": activation}))
        for engine in ("fused", "torch")
    )
    torch.testing.assert_close(weights(fused), weights(autograd), rtol=0, atol=1e-5)
    assert type(fused.actor.body[1]).__name__.lower() == activation
    for name in ("policy.py", "policy.c"):
        fused.export(name)


def test_a_single_environments_dict_is_no_set_of_groups():
    module = small(lambda: Bandit(Dict(policy=UNIT, privileged=UNIT), UNIT))
    assert len(fit(module).policy.layout.observations.public) == 2
