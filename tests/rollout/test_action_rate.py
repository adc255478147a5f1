"""`Evaluation.action_rate`, against the actions that the environments themselves received."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support.device import on_a_stand_in
from tests.support.games import Shifts
from tests.support.running import small, watch
from tests.support.simulators import Mjlab

CLOCK = Box(0, np.inf, (1,))


class Counting(gym.Env):
    """Its episodes may outlast an evaluation's buffer. The return adds up the action's changes."""

    observation_space = CLOCK
    action_space = Dict(
        gear=Discrete(3),
        torque=Box(-3, 7, (1,)),
        free=Box(-np.inf, np.inf, (1,)),
        count=Box(0, 50, (1,), np.int64),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.last = self.np_random.integers(60, 160), None
        return np.float32([self.left]), {}

    def step(self, action):
        now = np.r_[action["torque"] / 10, action["free"], action["count"] / 50]
        change = 0.0 if self.last is None else abs(now - self.last).mean()
        self.left, self.last = self.left - 1, now
        return np.float32([self.left]), change, self.left == 0, False, {}


def batch(mode):
    return lambda: gym.vector.VectorWrapper(SyncVectorEnv([Counting] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Counting, {}),
        (Counting, {"vectorization": "async"}),
        *((batch(mode), {}) for mode in AutoresetMode),
    ],
)
def test_the_rate_is_the_mean_change_within_episodes_as_a_share_of_the_range(env, options):
    result = small(env, n_envs=2, env_options=options).evaluate(5, deterministic=False)
    changes, counts = np.array(result.returns), np.array(result.lengths) - 1
    assert changes.min() > 1
    assert result.episode_action_rates == pytest.approx(changes / counts, rel=1e-5)
    assert result.action_rate == pytest.approx(changes.sum() / counts.sum(), rel=1e-5)


def test_it_is_logged_only_for_continuous_actions():
    evaluation = {"every": 128, "n_episodes": 2}
    module = small("Pendulum-v1", evaluation=evaluation, engine="torch")
    assert watch(module).metrics[-1]["eval/action_rate"] == module.evaluate().action_rate > 0
    module = small(evaluation=evaluation, engine="torch")
    assert "eval/action_rate" not in watch(module).metrics[-1]
    assert (module.evaluate().action_rate, module.evaluate().episode_action_rates) == (None, [])


def test_it_is_measured_in_a_buffer_on_a_device():
    class Paid(Mjlab):
        def step(self, actions):
            change = (actions[:, 0] - getattr(self, "last", 0)).abs()
            change, self.last = change * (self.episode_length_buf > 0), actions[:, 0].clone()
            observations, _, *rest = super().step(actions)
            return observations, change, *rest

    with on_a_stand_in() as options:
        evaluation = {"every": 128, "deterministic": False}
        module = small(Paid(device="cuda"), engine="torch", evaluation=evaluation)
        row = watch(module, **options).metrics[-1]
    assert row["eval/action_rate"] == pytest.approx(row["eval/mean_reward"] / 4, rel=1e-5)
    assert row["eval/action_rate"] > 0.1


def test_with_several_agents_each_is_compared_with_its_own_last_action():
    taken = {"a": [], "b": [], "c": []}

    class Steering(Shifts):
        def action_space(self, agent):
            return Box(-1, 1, (1,))

        def step(self, actions):
            for agent, action in actions.items():
                taken[agent].append(action[0])
            return super().step(actions)

    result = small(Steering).evaluate(1, deterministic=False)
    changes = np.concatenate([abs(np.diff(actions)) for actions in taken.values()])
    assert result.action_rate == pytest.approx(changes.mean() / 2, rel=1e-5)
