"""Small environments whose right answers are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

UNIT = Box(-1, 1, (1,))
# Each space's samples by their seed, since drawing one costs more than learning from it.
_DRAWN = {}


class Bandit(gymnasium.Env):
    """Random observations, and a reward of `score(observation, action)`. It checks each action."""

    def __init__(self, observation_space=UNIT, action_space=UNIT, score=None, length=1):
        self.observation_space, self.action_space = observation_space, action_space
        self._score, self._length = score, length
        self._drawn = _DRAWN.setdefault(repr(observation_space), {})

    def observe(self):
        seed = int(self.np_random.integers(256))
        if seed not in self._drawn:
            self.observation_space.seed(seed)
            self._drawn[seed] = self.observation_space.sample()
        return self._drawn[seed]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t, self._seen = 0, self.observe()
        return self._seen, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self._score(self._seen, action) if self._score else self.np_random.random()
        self._t, self._seen = self._t + 1, self.observe()
        return self._seen, reward, self._t == self._length, False, {}


class Counter(gymnasium.Env):
    """Observes `offset` + t, and ends in the ways given after `length` steps."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=5, terminates=False, truncates=True, reward=1.0, offset=0, pace=1):
        self._length, self._reward, self._offset, self._pace = length, reward, offset, pace
        self._terminates, self._truncates = terminates, truncates
        self.steps_taken = 0

    def observe(self):
        return np.array([self._offset + self._pace * self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps_taken = self.t + 1, self.steps_taken + 1
        over = self.t == self._length
        return self.observe(), self._reward, over and self._terminates, over and self._truncates, {}


class Rules(gymnasium.Env):
    """One to three moves are legal, and any other raises. The highest legal one is the best."""

    metadata = {"render_modes": []}

    def __init__(self, convention="info", n=6):
        self._convention, self.action_space = convention, Discrete(n)
        self.observation_space = UNIT
        if convention == "observation":
            self.observation_space = Dict(x=UNIT, action_mask=Box(0, 1, (n,), np.int8))
        if convention == "method":
            self.action_masks = lambda: self.legal

    def deal(self):
        self.legal = np.zeros(self.action_space.n, np.int8)
        self.legal[self.np_random.integers(self.action_space.n, size=3)] = 1
        x, shown = self.np_random.uniform(-1, 1, 1).astype(np.float32), {"action_mask": self.legal}
        if self._convention == "observation":
            return {"x": x, **shown}, {}
        return x, shown if self._convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self.deal()

    def step(self, action):
        if not self.legal[action]:
            raise RuntimeError("illegal move")
        reward, self._t = float(action == np.flatnonzero(self.legal)[-1]), self._t + 1
        observation, info = self.deal()
        return observation, reward, self._t == 5, False, info


class Recall(gymnasium.Env):
    """Name, at the third step, the cue shown at the first. Until then the legal moves change."""

    observation_space = Dict(cue=Discrete(3), clock=Discrete(4))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._t = int(self.np_random.integers(1, 3)), 0
        return {"cue": self._cue, "clock": 0}, self._lock()

    def _lock(self):
        self._legal = np.arange(3) != (0 if self._t == 2 else self.np_random.integers(3))
        return {"action_mask": self._legal}

    def step(self, action):
        if not self._legal[action]:
            raise RuntimeError("illegal move")
        self._t += 1
        reward = float(self._t == 3 and action == self._cue)
        return {"cue": 0, "clock": self._t}, reward, self._t == 3, False, self._lock()


class Tamper(gymnasium.Wrapper):
    """At its `at`-th step, it returns `change(outcome)`."""

    def __init__(self, env, at, change):
        super().__init__(env)
        self._left, self._change = at, change

    def step(self, action):
        outcome, self._left = self.env.step(action), self._left - 1
        return outcome if self._left else self._change(outcome)


def crash(_):
    raise OSError("the simulator fell over")


def cartpole():
    return gymnasium.make("CartPole-v1")
