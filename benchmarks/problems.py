"""The environments and wrappers that the tasks need, and that no package has."""

import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import TransformObservation
from pettingzoo.utils import BaseParallelWrapper


def cartpole_without_velocities():
    env = gymnasium.make("CartPole-v1")
    return TransformObservation(env, lambda o: o[::2], Box(-np.inf, np.inf, (2,)))


class Errand(gymnasium.Env):
    """Remember a door and an amount shown at the start, wait while doors lock, then deliver.

    The best return is 2. Without memory it is at most 1.
    """

    observation_space = Dict(door=Discrete(4), amount=Box(-1, 1, (1,)), clock=Discrete(5))
    action_space = Dict(door=Discrete(4), amount=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._door, self._clock = int(self.np_random.integers(1, 4)), 0
        self._amount = self.np_random.choice([-0.5, 0.5], 1).astype(np.float32)
        return {"door": self._door, "amount": self._amount, "clock": 0}, self._lock()

    def _lock(self):
        self._open = self.np_random.random(4) < 0.5
        self._open[self._door if self._clock == 4 else 0] = True
        self._open |= self._clock == 4 and np.arange(4) > 0
        return {"action_mask": self._open}

    def step(self, action):
        if not self._open[action["door"]]:
            raise RuntimeError("that door is locked")
        done, self._clock = self._clock == 4, min(self._clock + 1, 4)
        error = abs(float(action["amount"][0] - self._amount[0]))
        reward = done * ((action["door"] == self._door) + 1 - error)
        observation = {"door": 0, "amount": np.zeros(1, np.float32), "clock": self._clock}
        return observation, reward, done, False, self._lock()


class Timed(BaseParallelWrapper):
    """Sums the time that this process spends in `env.step`."""

    seconds = 0.0

    def step(self, actions):
        started = time.perf_counter()
        outcome = self.env.step(actions)
        Timed.seconds += time.perf_counter() - started
        return outcome


class Chain(gymnasium.Env):
    """Only 14 moves to the right in a row reach the reward, and each of them costs a little.

    A move to the left is free, and an episode has 14 steps. The best return is 0.86.
    """

    def __init__(self, length=14):
        self._length = length
        self.observation_space, self.action_space = Discrete(length + 1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place = self._age = 0
        return 0, {}

    def step(self, action):
        self._place, self._age = max(self._place + 2 * action - 1, 0), self._age + 1
        arrived = self._place == self._length
        return self._place, arrived - 0.01 * action, arrived, self._age == self._length, {}


class Inventory(gymnasium.Env):
    """Order stock that takes two days to come, against a demand that follows the week."""

    observation_space, action_space = Box(-np.inf, np.inf, (5,)), Discrete(21)

    def _observe(self):
        angle = 2 * np.pi * self._day / 7
        return np.float32([self._stock, *self._coming, np.sin(angle), np.cos(angle)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._day, self._stock, self._coming = 0, 20, [0, 0]
        return self._observe(), {}

    def step(self, action):
        self._stock += self._coming.pop(0)
        self._coming.append(2 * action)
        demand = self.np_random.poisson(10 + 5 * np.sin(2 * np.pi * self._day / 7))
        sold = min(self._stock, demand)
        self._stock, self._day = self._stock - sold, self._day + 1
        profit = 50 * sold - 20 * 2 * action - 100 * (action > 0) - 4 * self._stock
        return self._observe(), float(profit), False, self._day == 70, {}


class Thermostat(gymnasium.Env):
    """Bring a room to a wanted temperature and hold it. Only a limit of 24 steps ends a day."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(0, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        room, outside, wanted = self.np_random.uniform([14, -5, 19], [20, 10, 23])
        self._state, self._age = np.array([room, room, outside, wanted]), 0
        return self._state.astype(np.float32), {}

    def step(self, action):
        room, radiator, outside, wanted = self._state
        flow = 0.3 * (radiator - room)
        self._state[:2] += flow - 0.1 * (room - outside), action[0] - flow
        self._age += 1
        discomfort = abs(self._state[0] - wanted)
        return self._state.astype(np.float32), -discomfort, False, self._age == 24, {}


class Maze(gymnasium.Env):
    """Drive around a wall to the only rewarded place. Every push costs a little."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._velocity, self._age = self.np_random.normal(0.5, 0.05, 2), np.zeros(2), 0
        return np.float32([*self._place, *self._velocity]), {}

    def step(self, action):
        self._velocity = 0.8 * self._velocity + 0.03 * action
        x, y = self._place + self._velocity
        if not (0 <= x <= 3 and 0 <= y <= 3) or (x < 2.2 and 1.2 < y < 1.8):
            self._velocity *= 0
        self._place += self._velocity
        self._age += 1
        arrived = bool(np.linalg.norm(self._place - [0.5, 2.5]) < 0.3)
        reward = 10 * arrived - 0.01 * float(action @ action)
        return np.float32([*self._place, *self._velocity]), reward, arrived, self._age == 150, {}


class Trading(gymnasium.Env):
    """Hold a short, a flat or a long position in a price that reverts to 100. Each trade costs."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._price, self._position, self._age = 100.0, 0, 0
        return np.float32([self._price, 0]), {}

    def step(self, action):
        change = 0.05 * (100 - self._price) + self.np_random.normal()
        profit = (action - 1) * change - 0.2 * abs(action - 1 - self._position)
        self._price, self._position, self._age = self._price + change, action - 1, self._age + 1
        return np.float32([self._price, self._position]), profit, False, self._age == 200, {}


class Parking(gymnasium.Env):
    """Only coming to rest at the origin is rewarded, and every push costs a little."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self._state, self._age = np.array([2 * np.cos(angle), 2 * np.sin(angle), 0, 0]), 0
        return self._state.astype(np.float32), {}

    def step(self, action):
        self._state[2:] += 0.2 * action - 0.05 * self._state[2:]
        self._state[:2] += 0.2 * self._state[2:]
        self._age += 1
        parked = bool(abs(self._state).max() < 0.2)
        reward = 10 * parked - 0.02 * float(action @ action)
        return self._state.astype(np.float32), reward, parked, self._age == 100, {}


class ShuffledChain(Chain):
    """A chain in which the action that moves right differs from cell to cell.

    The best return is 1 - 0.01 * `length`.
    """

    def __init__(self, length=30):
        super().__init__(length)
        self._right = np.random.default_rng(0).integers(2, size=length + 1)

    def step(self, action):
        return super().step(int(action == self._right[self._place]))


class BitFlipping(gymnasium.Env):
    """Flip one bit at a time, until all match a goal. Only the match is rewarded."""

    def __init__(self, bits=16):
        pattern = MultiBinary(bits)
        self.observation_space = Dict(
            observation=pattern, achieved_goal=pattern, desired_goal=pattern
        )
        self.action_space = Discrete(bits)

    def _observe(self):
        bits = self._bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self._goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(0, 2, (2, self.action_space.n), np.int8)
        self._age = 0
        return self._observe(), {}

    def step(self, action):
        self._bits[action] ^= 1
        self._age += 1
        matches = self._bits.tobytes() == self._goal.tobytes()
        return self._observe(), float(matches), matches, self._age == len(self._bits), {}


class Game2048(gymnasium.Env):
    """The game 2048, with a one-hot board. A move that shifts no tile changes nothing."""

    observation_space, action_space = Box(0, 1, (4, 4, 16), np.uint8), Discrete(4)
    _ONE_HOT = np.eye(16, dtype=np.uint8)
    # For each move, the cells of each line, starting with the one that the tiles slide toward.
    _LINES = tuple(np.rot90(np.arange(16).reshape(4, 4), k).tolist() for k in range(4))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._powers = [0] * 16
        self._add_tile()
        self._add_tile()
        return self._ONE_HOT[self._powers].reshape(4, 4, 16), {}

    def _add_tile(self):
        empty = [cell for cell, power in enumerate(self._powers) if not power]
        place, size = self.np_random.random(2)
        self._powers[empty[int(place * len(empty))]] = 1 + int(size < 0.1)

    def _moved(self, action):
        powers, points = [0] * 16, 0
        for line in self._LINES[action]:
            tiles = [self._powers[cell] for cell in line if self._powers[cell]]
            for place, cell in enumerate(line):
                if place + 1 < len(tiles) and tiles[place] == tiles[place + 1]:
                    tiles[place : place + 2] = [tiles[place] + 1]
                    points += 2 ** tiles[place]
                if place < len(tiles):
                    powers[cell] = tiles[place]
        return powers, points

    def step(self, action):
        powers, points = self._moved(action)
        if powers != self._powers:
            self._powers = powers
            self._add_tile()
        is_over = all(self._powers) and all(self._moved(a)[0] == self._powers for a in (0, 1))
        return self._ONE_HOT[self._powers].reshape(4, 4, 16), float(points), is_over, False, {}
