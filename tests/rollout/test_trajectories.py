"""`evaluate(record=True)`, against what the environments themselves gave and received."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from ppo_lightning import PPOError
from ppo_lightning.rollout.evaluation import episode_seeds
from tests.support.envs import Bandit, Counter, Rules
from tests.support.games import Shifts
from tests.support.running import fit, small
from tests.support.sets import SETS, Everything
from tests.support.spaces import random_space, stack


def flattened(name, value):
    if not isinstance(value, dict | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in flattened(f"{name}.{key}", part).items()}


@pytest.mark.parametrize("seed", [0, 3, 6, 7])
def test_the_recorded_steps_are_the_environments_own(seed):
    rng, logs = np.random.default_rng(seed), {}
    spaces = random_space(rng), random_space(rng)

    class Logged(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            self._seen, info = self.env.reset(seed=seed)
            self._log = logs[seed] = []
            return self._seen, info

        def step(self, action):
            seen, (self._seen, reward, *others) = self._seen, self.env.step(action)
            self._log.append((seen, action, reward))
            return self._seen, reward, *others

    module = small(lambda: Logged(Bandit(*spaces, length=3)), n_envs=2)
    recorded = module.evaluate(4, 7, deterministic=False, record=True).trajectories
    seen, actions, rewards = zip(
        *(s for one in episode_seeds(4, 7) for s in logs[one]), strict=True
    )
    expected = flattened("observations", stack(spaces[0], seen))
    expected |= flattened("actions", stack(spaces[1], actions)) | {"rewards": np.array(rewards)}
    for name, values in expected.items():
        assert (recorded[name].shape, recorded[name].dtype) == (values.shape, values.dtype), name
        np.testing.assert_allclose(recorded[name], values, rtol=1e-6)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_of_a_batch_follow_each_other_whole(mode):
    """One of them outlasts an evaluation's buffer, and is cut."""
    makers = [lambda: Counter(2, terminates=True, truncates=False), lambda: Counter(999)]
    env = VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))
    with pytest.warns(UserWarning, match="cut at 130"):
        result = small(env, env_options={"episode_cutoff": 130}).evaluate(3, record=True)
    recorded = result.trajectories
    assert recorded["observations"][:, 0].tolist() == [0, 1, *range(130), 0, 1]
    flags = {"episode_starts": [0, 2, 132], "terminated": [1, 133], "truncated": [131]}
    assert {name: np.flatnonzero(recorded[name]).tolist() for name in flags} == flags


@pytest.mark.parametrize("convention", ["info", "observation"])
def test_a_recording_is_cloned_with_its_masks(convention):
    env = functools.partial(Rules, convention)
    teacher = small(env, seed=1)
    assert teacher.evaluate(2).trajectories is None
    recorded = teacher.evaluate(60, record=True).trajectories
    assert recorded["action_masks"][np.arange(300), recorded["actions"]].all()
    student = fit(small(env, demonstrations=recorded, learning_rate=1e-9))
    agreed = student.evaluate(60, 1, record=True).trajectories["actions"] == recorded["actions"]
    assert agreed.mean() > 0.85


def test_what_arrays_cannot_hold_is_refused():
    with pytest.raises(PPOError, match="single agent"):
        small(Shifts).evaluate(record=True)
    with pytest.raises(PPOError, match="Sequence or a Graph"):
        small(Everything, sets=SETS).evaluate(record=True)
