"""Limits on the sums of costs, and the infos that carry those."""

import logging

import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.search.scores import Comparison, Score
from tests.support.envs import Bandit, Counter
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


def test_searches_put_the_limits_first():
    found = {
        ("fast", 0): Score(9, excess=0.5),
        ("nearly", 0): Score(8, excess=0.1),
        ("safe", 0): Score(-5),
    }
    ranked = sorted(found, key=lambda run: found[run].ranking("mean_return"))
    assert [name for name, _ in ranked] == ["fast", "nearly", "safe"]
    comparison = Comparison.of(found, ["fast", "nearly", "safe"], [0], "mean_return", {})
    assert comparison.best == "safe" and "fast broke a limit on 1 of 1" in str(comparison)


def test_a_limit_that_cannot_be_met_is_said_at_the_end(caplog):
    with caplog.at_level(logging.INFO):
        learn(Ticking, 512, constraints={"cost": 10})
    assert (
        "The limit of 10 on cost was not met: the final policy's mean is 15." in caplog.messages[-1]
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
    watcher = watch(module := small(env, constraints={"cost": 1}, total_timesteps=1024))
    assert max(watcher.series("rollout/cost")) < 0.5
    assert module.live_run.state.controllers["cost"]["gap"] > 1
    assert watcher.series("train/multiplier/cost")[-1] > 0
