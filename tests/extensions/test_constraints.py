"""Limits on the sums of costs, and the infos that carry those."""

import logging
import math

import pytest
from gymnasium.spaces import MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from benchmarks.brought import Edge, Gamble, Heater, Rig
from ppo_lightning import PPOError, PPOModule
from ppo_lightning.algorithm.cost_bounds import CostEstimate
from ppo_lightning.extensions.constraints.cost_sampler import CostSampler
from ppo_lightning.tools.search.scores import Comparison, RunScore
from tests.support.envs import UNIT, Bandit, Counter
from tests.support.games import Shifts
from tests.support.running import differences, fit, fit_and_save, learn, small, watch, weights


class Speeding(Bandit):
    """Each of five steps earns the action, and costs the action plus 1."""

    def __init__(self, rewards=1.0, costs=1.0):
        super().__init__(score=lambda _, action: rewards * action[0], length=5)
        self._costs = costs

    def step(self, action):
        return *super().step(action)[:4], {"cost": self._costs * (1 + float(action[0]))}


@pytest.mark.parametrize(("rewards", "costs"), [(1, 1), (1e-3, 1e3)])
def test_the_policy_ends_just_within_the_limit_in_any_units(rewards, costs):
    settings = {"constraints": {"cost": 4 * costs}, "seed": 0, "total_timesteps": 60_000}
    module = PPOModule(lambda: Speeding(rewards, costs), n_steps=32, n_epochs=3, **settings)
    assert 3 < fit(module).evaluate(50).costs["cost"] / costs <= 4


def test_the_engines_agree_and_each_resumes_exactly():
    trained = []
    for engine in "fused", "torch":
        settings = {"constraints": {"cost": 1}, "engine": engine, "total_timesteps": 384}
        whole = fit_and_save(module := small(Speeding, **settings), f"whole-{engine}")
        half = fit_and_save(small(Speeding, **settings), engine, max_epochs=2)
        assert not differences(
            whole, fit_and_save(small(Speeding, **settings), engine, ckpt_path=half)
        )
        trained.append(weights(module))
    assert trained[0] == pytest.approx(trained[1], abs=1e-4)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_probe_in_the_kernels_takes_the_actions_of_an_evaluation(memory, monkeypatch):
    class Mixed(Bandit):
        def __init__(self):
            actions = Tuple([MultiDiscrete([4, 3]), UNIT])
            super().__init__(action_space=actions, score=lambda *_: 0, length=5)

        def step(self, action):
            return *super().step(action)[:4], {"cost": float(action[0] @ [1, 4] + action[1][0])}

    def in_both_ways(sampler, count, learners):
        expected = sampler.sample("probes", 4, key=1).costs["cost"]
        pairs.append(((found := probe(sampler, 4, learners))["cost"].mean, expected))
        return found

    pairs, probe = [], CostSampler.probe
    monkeypatch.setattr(CostSampler, "probe", in_both_ways)
    settings = {"constraints": {"cost": 1}, "network": {"memory": memory}, "n_epochs": 1}
    learn(Mixed, 2048, engine="fused", **settings)
    assert pairs and all(found == pytest.approx(expected, abs=1e-4) for found, expected in pairs)


class Ticking(Counter):
    def step(self, action):
        outcome = super().step(action)[:4]
        return *outcome, {"cost": self.t} | ({"last": 7} if self.t == 5 else {})


def batch(mode):
    return VectorWrapper(SyncVectorEnv([Ticking], autoreset_mode=mode))


@pytest.mark.parametrize("how", ["sync", "async", *AutoresetMode], ids=str)
def test_each_steps_numbers_reach_the_rollout_and_their_sums_the_log(how):
    is_plain = isinstance(how, str)
    options = {"info_keys": ["last"], "vectorization": how if is_plain else "sync"}
    settings = {"n_envs": 1, "total_timesteps": 1, "constraints": {"cost": 20}}
    watcher = watch(small(Ticking if is_plain else batch(how), env_options=options, **settings))
    infos = {key: values[:7].tolist() for key, values in watcher.rollouts[0].infos.items()}
    assert infos == {"cost": [1, 2, 3, 4, 5, 1, 2], "last": [0, 0, 0, 0, 7, 0, 0]}
    assert watcher.series("rollout/cost") == [15]


def test_in_a_game_the_cost_is_the_mean_over_the_agents():
    module = fit(small(Shifts, constraints={"steps": 1}))
    # The steps of `a` are 1 to 10, those of `b` 1 and 2, and those of `c` 5 to 10.
    assert module.evaluate(1).costs == {"steps": pytest.approx((55 + 3 + 45) / 3)}


def test_the_best_checkpoint_is_the_best_within_the_limit():
    class Scripted(PPOModule):
        def on_train_batch_start(self, *_):
            self.actor.body[-1].bias.data.fill_([0.9, -0.9, -0.5, 0.5][self.env_steps // 128])

    settings = {"constraints": {"cost": 4}, "evaluation": {"every": 128}, "learning_rate": 0}
    fit_and_save(small(Speeding, Scripted, total_timesteps=512, **settings), "run")
    assert PPOModule.load_from_checkpoint("run").env_steps == 384


def test_a_last_policy_that_breaks_the_limit_gives_way_to_the_latest_safe_one(caplog):
    class Scripted(PPOModule):
        def on_train_batch_start(self, *_):
            self.actor.body[-1].bias.data.fill_(0.9 if self.env_steps >= 1920 else -0.9)

    settings = {"constraints": {"cost": 4}, "learning_rate": 0, "total_timesteps": 2048}
    with caplog.at_level(logging.INFO):
        path = fit_and_save(module := small(Speeding, Scripted, **settings), "run")
    for one in module, PPOModule.load_from_checkpoint(path, env=Speeding):
        assert one.evaluate().costs["cost"] == pytest.approx(5 * (1 - 0.9), abs=0.05)
    assert "step 1,920" in caplog.text


def test_searches_put_the_limits_first():
    found = {
        ("fast", 0): RunScore(9, excess=0.5),
        ("nearly", 0): RunScore(8, excess=0.1),
        ("safe", 0): RunScore(-5),
    }
    ranked = sorted(found, key=lambda run: found[run].ranking("mean_return"))
    assert [name for name, _ in ranked] == ["fast", "nearly", "safe"]
    comparison = Comparison.of(found, ["fast", "nearly", "safe"], [0], "mean_return", {})
    assert comparison.best == "safe" and "fast violated a constraint on 1 of 1" in str(comparison)


def test_a_limit_that_cannot_be_met_is_said_at_the_end(caplog):
    with caplog.at_level(logging.INFO):
        learn(Ticking, 512, constraints={"cost": 10})
    assert (
        "The constraint on cost (threshold 10) is not satisfied: the final policy's mean is 15 "
        in caplog.messages[-1]
    )


def test_a_key_that_is_never_given_is_an_error():
    with pytest.raises(PPOError, match="constraints names 'costs', which no info has held"):
        fit(small(Ticking, constraints={"costs": 10}))


class Steady(Bandit):
    """Only actions near the same one cost anything, as those of deterministic play do."""

    def __init__(self):
        super().__init__(length=2)
        self._before = 0.0

    def step(self, action):
        cost, self._before = float(abs(action[0] - self._before) < 0.05), action[0]
        return *super().step(action)[:4], {"cost": cost}


@pytest.mark.parametrize("env", [Steady, Steady()])
def test_deterministic_play_is_watched_without_being_asked_for(env):
    watcher = watch(small(env, constraints={"cost": 1}, total_timesteps=1024))
    assert max(watcher.series("rollout/cost")) < 0.5
    assert max(watcher.series("train/multiplier/cost")) > 0


@pytest.mark.parametrize(
    ("env", "steps", "key", "limit", "least"),
    [
        (Heater, 40_000, "cold", 5, -15.5),
        (Edge, 40_000, "cost", 0, 8),
        (Edge, 40_000, "cost", 0.5, 8),
        # Its exploration noise alone has a jerk of over 200.
        (Rig, 100_000, "jerk", 40, -250),
    ],
)
def test_the_default_ends_near_the_best_policy_within_the_limit(env, steps, key, limit, least):
    module = fit(PPOModule(env, total_timesteps=steps, constraints={key: limit}, seed=0))
    found = module.evaluate(30)
    assert found.costs[key] <= limit and found.mean_return > least


@pytest.mark.parametrize("every", [None, 1000])
def test_the_best_checkpoint_keeps_a_limit_on_a_rare_cost(every):
    settings = {"constraints": {"crash": 0.01}, "evaluation": {"every": every}, "seed": 0}
    fit_and_save(PPOModule(Gamble, total_timesteps=30_000, **settings), "run")
    best = PPOModule.load_from_checkpoint("run/checkpoints/best.ckpt")
    gambles = best.predict([[x / 100] for x in range(100)])[0].mean()
    assert 0.05 * gambles <= 0.012


def test_too_few_episodes_leave_it_unknown(caplog):
    with caplog.at_level(logging.INFO):
        learn(Gamble, 512, constraints={"crash": 0.055}, evaluation={"every": 512})
    assert (
        "It is not known whether the constraint on crash (threshold 0.055) is satisfied"
        in caplog.messages[-1]
    )


@pytest.mark.parametrize(
    ("costs", "limit", "bound", "is_kept"),
    [
        # The rule of three.
        ([0] * 10, 0.01, 0.3, False),
        ([0] * 400, 0.01, 0.0075, True),
        ([0] * 299, 0, 3 / 299, False),
        ([0] * 300, 0, 0.01, True),
        # The mean is 2, its standard error 1 / sqrt(3), and t is 2.353 with 3 degrees of freedom.
        ([1, 1, 3, 3], 5, 2 + 2.353 / math.sqrt(3) + 3 / 4, True),
        ([1], 5, math.inf, False),
    ],
)
def test_the_bound_on_a_cost(costs, limit, bound, is_kept):
    estimate = CostEstimate(costs, limit, worst=1)
    assert estimate.upper_bound == pytest.approx(bound, rel=1e-3)
    assert estimate.is_kept == is_kept and not estimate.is_broken


def test_a_resume_refuses_a_misspelt_key():
    path = fit_and_save(small(Gamble, constraints={"crash": 0.01}), ".")
    with pytest.raises(PPOError, match="'crush', which no info has held"):
        fit(small(Gamble, constraints={"crush": 0.01}, total_timesteps=256), ckpt_path=path)


def test_an_evaluation_environment_without_the_key_is_refused_after_one_rollout():
    module = small(
        Ticking, constraints={"cost": 9}, evaluation={"env": Counter}, total_timesteps=9999
    )
    with pytest.raises(PPOError, match="'cost', which no info has held in an evaluation"):
        fit(module)
    assert module.env_steps == 128


def test_a_key_that_training_gives_only_with_a_cost_may_be_missing_from_an_evaluation():
    module = small(Ticking, constraints={"last": 9}, evaluation={"env": Counter})
    assert fit(module).evaluate().costs == {"last": 0}
