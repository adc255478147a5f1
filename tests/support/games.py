"""Small PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv, ParallelEnv

CLOCK = Box(-np.inf, np.inf, (2,))


class Spaced:
    metadata = {"render_modes": []}
    render_mode = None

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        """The time, and who is looking."""
        return np.array([self.t, self.possible_agents.index(agent)], np.float32)

    def close(self):
        pass


class Shifts(Spaced, ParallelEnv):
    """Over 10 steps, `a` stays, `b` terminates at step 2, and `c` first appears at step 4.

    At each of its steps, `a` earns 1, `b` 10 and `c` 100. The episode ends by truncation.
    """

    possible_agents = ["a", "b", "c"]

    def __init__(self, shuffles=False):
        self._order = np.random.default_rng() if shuffles else None

    def _arranged(self, values):
        keys = self._order.permutation(list(values)).tolist() if self._order else values
        return {key: values[key] for key in keys}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.t += 1
        shown = self.agents + ["c"] * (self.t == 4)
        outcome = (
            {a: self.observe(a) for a in shown},
            {a: {"a": 1, "b": 10, "c": 100}[a] * (a in actions) for a in shown},
            {a: a == "b" and self.t == 2 for a in shown},
            dict.fromkeys(shown, self.t == 10),
            {a: {"steps": self.t} for a in shown},
        )
        staying = {a: None for a in shown if not (outcome[2][a] or outcome[3][a])}
        self.agents = list(self._arranged(staying))
        return tuple(map(self._arranged, outcome))


class Scripted(Spaced, AECEnv):
    """`x` and `o` move in the order of `script`. Each of its entries is a mover and the rewards."""

    possible_agents = ["x", "o"]

    def __init__(self, script, truncates=False):
        self._script, self._truncates = script, truncates

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["x", "o"]
        self.rewards, self._cumulative_rewards = ({"x": 0, "o": 0} for _ in range(2))
        self.terminations, self.truncations = ({"x": False, "o": False} for _ in range(2))
        self.infos, self.agent_selection = {"x": {}, "o": {}}, self._script[0][0]

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self.rewards = dict(zip("xo", self._script[self.t][1:], strict=True))
        self.t += 1
        if self.t < len(self._script):
            self.agent_selection = self._script[self.t][0]
        else:
            (self.truncations if self._truncates else self.terminations).update(x=True, o=True)


class Signal(Spaced, ParallelEnv):
    """A `teller` sees a secret, and a `guesser`, of other spaces, is paid for naming it next.

    The guesser hears only at the second of three steps, so it needs a memory. Its last action is
    forbidden by a mask in the info.
    """

    possible_agents = ["teller", "guesser"]
    gain = 1.0

    def observation_space(self, agent):
        return Discrete(2) if agent == "teller" else Dict(heard=Discrete(3), clock=Box(0, 3, (1,)))

    def action_space(self, agent):
        return Discrete(2 if agent == "teller" else 3)

    def _show(self, heard):
        guesser = {"heard": heard, "clock": np.array([self.t], np.float32)}
        infos = {"teller": {}, "guesser": {"action_mask": np.array([1, 1, 0], np.int8)}}
        return {"teller": self._secret, "guesser": guesser}, infos

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, self.possible_agents[:]
        self._secret = int(np.random.default_rng(seed).integers(2))
        return self._show(2)

    def step(self, actions):
        assert actions["guesser"] != 2
        self.t += 1
        observations, infos = self._show(actions["teller"] if self.t == 1 else 2)
        reward = self.gain * (self.t == 3 and actions["guesser"] == self._secret)
        everyone, self.agents = self.agents, self.agents * (self.t < 3)
        flags = dict.fromkeys(everyone, self.t == 3), dict.fromkeys(everyone, False)
        return observations, dict.fromkeys(everyone, reward), *flags, infos


class Nim(Spaced, AECEnv):
    """Take one or two of 4 to 8 stones. Whoever takes the last wins. A wrong move raises."""

    possible_agents = ["x", "o"]

    def observation_space(self, agent):
        return Dict(observation=Discrete(9), action_mask=Box(0, 1, (2,), np.int8))

    def observe(self, agent):
        return {"observation": self.left, "action_mask": np.int8([self.left > 0, self.left > 1])}

    def reset(self, seed=None, options=None):
        self.left, self.agents = int(np.random.default_rng(seed).integers(4, 9)), ["x", "o"]
        self.rewards, self._cumulative_rewards = ({"x": 0, "o": 0} for _ in range(2))
        self.terminations, self.truncations = ({"x": False, "o": False} for _ in range(2))
        self.infos, self.agent_selection = {"x": {}, "o": {}}, "x"

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        assert action < self.left
        self.left -= action + 1
        self.agent_selection = other = "o" if mover == "x" else "x"
        if not self.left:
            self.rewards, self.terminations = {mover: 1, other: -1}, {"x": True, "o": True}
