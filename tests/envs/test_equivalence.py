"""Any environment gives the same transitions and logs, however it is run."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.running import small, watch
from tests.support.spaces import random_space, samples

STEPS = 24
STEP = st.fixed_dictionaries(
    {
        "reward": st.integers(-8, 8).map(lambda eighths: eighths / 8),
        "form": st.sampled_from([float, np.float32, np.array]),
        "terminated": st.sampled_from([False, False, True]),
        "truncated": st.sampled_from([False, False, True]),
        "score": st.none() | st.integers(0, 9),
    }
)


class Scripted(gymnasium.Env):
    """Plays its script round and round. With `reuses`, it returns the same arrays and info."""

    action_space = Discrete(2)

    def __init__(self, space, script, reuses):
        self.observation_space, self._script, self._reuses = space, script, reuses
        self._values, self._shown, self._t = samples(space, 7), 0, 0
        self._arrays, self._info = tree_map(np.array, self._values[0]), {}

    def _observe(self):
        self._shown += 1
        value = tree_map(np.array, self._values[self._shown % 7])
        if not self._reuses:
            return value
        tree_map(np.copyto, self._arrays, value)
        return self._arrays

    def reset(self, *, seed=None, options=None):
        self._info.clear()
        return self._observe(), self._info if self._reuses else {}

    def step(self, action):
        step, self._t = self._script[self._t % len(self._script)], self._t + 1
        info = self._info if self._reuses else {}
        info.clear()
        info |= {} if step["score"] is None else {"score": step["score"]}
        return (
            self._observe(),
            step["form"](step["reward"]),
            step["terminated"],
            step["truncated"],
            info,
        )


def rows(inputs):
    return np.hstack([leaf.flatten(1) for leaf in tree_leaves(inputs)]).tolist()


def experience(env, n_steps=STEPS, **options):
    module = small(
        env,
        n_envs=1,
        n_steps=n_steps,
        total_timesteps=1,
        n_epochs=1,
        engine="torch",
        normalize={"observations": False},
        env_options={"info_keys": ["score"], **options},
    )
    watcher = watch(module)
    (rollout,), (row,) = watcher.rollouts, watcher.metrics
    fields = (getattr(rollout, name).tolist() for name in ("rewards", "terminated", "truncated"))
    logged = {key: value for key, value in row.items() if key.startswith("rollout/")}
    return rows(rollout.inputs), rows(rollout.next_inputs), *fields, logged


@pytest.mark.filterwarnings("ignore:.*info_keys names")
@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    script=st.lists(STEP, min_size=3, max_size=8),
    frames=st.integers(1, 3),
)
def test_every_way_of_running_gives_the_same_transitions_and_logs(seed, script, frames):
    def make(reuses=False):
        return Scripted(random_space(np.random.default_rng(seed)), script, reuses)

    expected = *_, rewards, terminated, truncated, logged = experience(make, frame_stack=frames)
    played = (script * STEPS)[:STEPS]
    assert rewards == [step["reward"] for step in played]
    ends = [t for t, step in enumerate(played) if step["terminated"] or step["truncated"]]
    assert np.flatnonzero(np.logical_or(terminated, truncated)).tolist() == ends
    if ends:
        assert logged["rollout/ep_rew_mean"] == pytest.approx(
            sum(rewards[: ends[-1] + 1]) / len(ends)
        )

    for vectorization, reuses in [("sync", True), ("async", False), ("async", True)]:
        options = {"frame_stack": frames, "vectorization": vectorization}
        assert experience(make, kwargs={"reuses": reuses}, **options) == expected
    for mode in AutoresetMode:
        # Gymnasium's own stack and same-step reset keep the arrays that they are given.
        def one(mode=mode):
            env = make(reuses=frames == 1 and mode is not AutoresetMode.SAME_STEP)
            return FrameStackObservation(env, frames) if frames > 1 else env

        batch = VectorWrapper(SyncVectorEnv([one], autoreset_mode=mode, copy=False))
        resets = sum(t < STEPS - 1 for t in ends) * (mode is AutoresetMode.NEXT_STEP)
        assert experience(batch, STEPS + resets) == expected
