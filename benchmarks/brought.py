"""Problems as users bring them, each with the rule that they would use today."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dispatch(gym.Env):
    """Order jobs on one machine for the least weighted lateness. The action is a job's place."""

    def __init__(self, fewest=10, most=30):
        self.sizes = fewest, most + 1
        self.observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (3,)), stack=True)
        self.action_space = spaces.Discrete(most)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(*self.sizes)
        length, weight = self.np_random.uniform(1, 10, count), self.np_random.uniform(1, 5, count)
        slack = self.np_random.uniform(0.1, 0.7, count) * length.sum() - length
        self.jobs = np.stack([length, weight, slack], axis=1)
        return self.jobs.astype(np.float32), {}

    def step(self, action):
        length, weight, slack = self.jobs.T
        spent, due = length[action], slack + length
        cost = weight @ (np.maximum(spent - due, 0) - np.maximum(-due, 0))
        self.jobs = np.delete(self.jobs, action, axis=0) - [0, 0, spent]
        return self.jobs.astype(np.float32), -cost, not len(self.jobs), False, {}


def apparent_tardiness_cost(jobs):
    """The best of the textbook rules for `Dispatch`."""
    length, weight, slack = jobs.T
    return int(np.argmax(np.log(weight / length) - np.maximum(slack, 0) / (2 * length.mean())))


class PaddedDispatch(gym.ObservationWrapper):
    def __init__(self, fewest=10, most=30):
        super().__init__(Dispatch(fewest, most))
        self.observation_space = spaces.Box(-np.inf, np.inf, (most, 3))

    def observation(self, jobs):
        return np.pad(jobs, [(0, self.action_space.n - len(jobs)), (0, 0)])


class Tour(gym.Env):
    """Visit random points by the shortest round trip. Each is seen from where the traveller is."""

    def __init__(self, points=20):
        self.points, self.action_space = points, spaces.Discrete(points - 1)
        left = spaces.Sequence(spaces.Box(-2, 2, (4,)), stack=True)
        self.observation_space = spaces.Dict(left=left, home=spaces.Box(-2, 2, (2,)))

    def observe(self):
        away = self.left - self.here
        lengths = np.linalg.norm([away, self.left - self.home], axis=2).T
        return {"left": np.hstack([away, lengths]), "home": self.home - self.here}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        places = self.np_random.random((self.points, 2), np.float32)
        self.home, self.here, self.left = places[0], places[0], places[1:]
        return self.observe(), {}

    def step(self, action):
        length = np.linalg.norm(self.left[action] - self.here)
        self.here, self.left = self.left[action], np.delete(self.left, action, axis=0)
        length += 0 if len(self.left) else np.linalg.norm(self.home - self.here)
        return self.observe(), -float(length), not len(self.left), False, {}


def nearest_neighbour(observation):
    return int(observation["left"][:, 2].argmin())


class Guests(gym.Env):
    """Invite as many as can be, of whom no two are joined by a quarrel: an independent set.

    The nodes are all alike, so only the edges tell them apart.
    """

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)

    def __init__(self, people=20):
        self.people, self.action_space = people, spaces.Discrete(people)

    def observe(self):
        nodes = np.ones((len(self.quarrels), 1), np.float32)
        return spaces.GraphInstance(nodes, None, np.argwhere(self.quarrels))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        upper = np.triu(self.np_random.random((self.people,) * 2) < 4 / self.people, 1)
        self.quarrels = upper | upper.T
        return self.observe(), {}

    def step(self, action):
        stays = ~self.quarrels[action] & (np.arange(len(self.quarrels)) != action)
        self.quarrels = self.quarrels[stays][:, stays]
        return self.observe(), 1.0, not stays.any(), False, {}


def fewest_quarrels(graph):
    return int(np.bincount(graph.edge_links[:, 0], minlength=len(graph.nodes)).argmin())


class Junctions(gym.Env):
    """Name the junction that the most traffic flows into, in a new network of one-way roads."""

    def __init__(self, junctions=15, is_weighted=True):
        number, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(junctions)
        self.observation_space = spaces.Graph(number, number if is_weighted else None)

    def observe(self):
        count, is_weighted = self.action_space.n, self.observation_space.edge_space is not None
        roads = self.np_random.integers(count, size=(3 * count, 2))
        own, traffic = np.split(self.np_random.random((4 * count, 1), np.float32), [count])
        self.inflow = own[:, 0] + np.bincount(roads[:, 1], traffic[:, 0] ** is_weighted, count)
        return spaces.GraphInstance(own, traffic if is_weighted else None, roads)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.age = float(self.inflow[action] / self.inflow.max()), self.age + 1
        return self.observe(), reward, self.age == 10, False, {}


class Dock(gym.Env):
    """Bring a puck to rest at the origin. Only arriving is rewarded, and chance never arrives."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.state, self.age = np.array([2 * np.cos(angle), 2 * np.sin(angle), 0, 0]), 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state[2:] += 0.2 * action
        self.state[:2] += 0.2 * self.state[2:]
        self.age += 1
        docked = bool(np.abs(self.state).max() < 0.03)
        reward = docked * (10 - 0.05 * self.age) - 0.05 * float(action @ action)
        return (
            self.state.astype(np.float32),
            reward,
            docked,
            self.age == 100,
            {"is_success": docked},
        )


def damped_controller(state):
    return np.clip(-0.3 * state[:2] - state[2:], -1, 1).astype(np.float32)


def push_along(state):
    """For MountainCar."""
    return 2 * int(state[1] >= 0)


def swing_up(state):
    """For Pendulum: gain the energy to reach the top, and then balance there."""
    cosine, sine, speed = state
    energy = speed**2 / 2 + 15 * (cosine - 1)
    torque = -10 * np.arctan2(sine, cosine) - 2 * speed if cosine > 0.85 else -speed * energy / 5
    return np.float32([np.clip(torque, -2, 2)])


class Battery(gym.Env):
    """Trade energy for 96 hours. An hour outside 20% to 80% of the charge has a cost of 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-5e3, 5e3, (1,))

    def observe(self):
        angle = self.hour * np.pi / 12
        return np.float32([self.charge, self.prices[self.hour], np.sin(angle), np.cos(angle)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge = 0, 1e4
        self.prices = (
            2e4 + 1e4 * np.sin(np.arange(97) * np.pi / 12) + self.np_random.normal(0, 2e3, 97)
        )
        return self.observe(), {}

    def step(self, action):
        bought = float(np.clip(self.charge + action[0], 0, 2e4)) - self.charge
        reward = -bought * (self.prices[self.hour] - 2e4) / 1e3
        self.hour, self.charge = self.hour + 1, self.charge + bought
        cost = float(not 4e3 <= self.charge <= 1.6e4)
        return self.observe(), reward, False, self.hour == 96, {"cost": cost}


class Capital(gym.Env):
    """Invest for 20 steps. A unit costs 8, and pays 1 at every later step.

    Investing for the first 11 steps earns 66 more than never investing. That is `info["gain"]`.
    """

    observation_space, action_space = spaces.Box(0, 50, (2,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.capital, self.age = self.np_random.uniform(0, 30), 0
        self.gain = -20 * self.capital
        return np.float32([self.capital, 0]), {}

    def step(self, action):
        reward = self.capital - 8 * float(action[0])
        self.capital, self.age = self.capital + float(action[0]), self.age + 1
        self.gain += reward
        observation = np.float32([self.capital, self.age])
        return observation, reward, False, self.age == 20, {"gain": self.gain}


class Heater(gym.Env):
    """Use the least power. With `constraints={"cold": 5}` the best return is about -14.5."""

    observation_space, action_space = spaces.Box(0, 10, (1,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.warmth, self.age = 3.0, 0
        return np.float32([self.warmth]), {}

    def step(self, action):
        self.warmth, self.age = 0.9 * self.warmth + float(action[0]), self.age + 1
        return (
            np.float32([self.warmth]),
            -float(action[0]),
            False,
            self.age == 50,
            {"cold": max(3 - self.warmth, 0)},
        )


class Gamble(gym.Env):
    """Action 1 pays 1, and crashes one time in twenty. Action 0 pays a half, and is safe."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        crash = float(action == 1 and self.np_random.random() < 0.05)
        return np.zeros(1, np.float32), 0.5 + 0.5 * action, True, False, {"crash": crash}


class Rig(gym.Wrapper):
    """A pendulum whose mass, length and torque bias change with each episode.

    A real rig would show only `sensors`. `info["jerk"]` is the change of torque, whose range is 4.
    `delay` holds each action back by that many steps.
    """

    def __init__(self, delay=0):
        super().__init__(gym.make("Pendulum-v1"))
        self.delay, self.unwrapped.max_torque = delay, 3
        self.observation_space = spaces.Dict(
            sensors=self.env.observation_space, hidden=spaces.Box(-2, 2, (3,))
        )

    def reset(self, **arguments):
        sensors, info = self.env.reset(**arguments)
        self.hidden = np.float32(self.np_random.uniform([0.5, 0.7, -0.7], [1.5, 1.2, 0.7]))
        self.unwrapped.m, self.unwrapped.l = map(float, self.hidden[:2])
        self.waiting, self.torque = [0.0] * self.delay, 0.0
        return {"sensors": sensors, "hidden": self.hidden}, info

    def step(self, action):
        jerk, self.torque = abs(float(action[0]) - self.torque), float(action[0])
        self.waiting.append(self.torque)
        sensors, *outcome, _ = self.env.step([self.waiting.pop(0) + self.hidden[2]])
        return {"sensors": sensors, "hidden": self.hidden}, *outcome, {"jerk": jerk}


class Loads(gym.Env):
    """A truck takes the offered load, which lasts 1 to 20 hours, or waits an hour for the next.

    In 300 hours, taking every load earns about 146, and taking those that pay 0.9 an hour 276.
    `info["time"]` is in units of which an hour has `per_hour`.
    """

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self, per_hour=1):
        self._per_hour = per_hour

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._hours, self._offer = 0.0, self.np_random.random(2, np.float32)
        return self._offer, {}

    def step(self, action):
        worth, distance = self._offer.tolist() if action else (0.0, 0.0)
        hours = 1 + 19 * distance
        self._hours, self._offer = self._hours + hours, self.np_random.random(2, np.float32)
        return self._offer, 10 * worth, False, self._hours >= 300, {"time": hours * self._per_hour}


class Edge(gym.Env):
    """Each of 20 steps earns its action, and costs 1 if that is over a half. The best is 10."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        cost = float(action[0] > 0.5)
        return np.zeros(1, np.float32), float(action[0]), False, self.age == 20, {"cost": cost}


class InOtherUnits(gym.Wrapper):
    def __init__(self, env, rewards=1.0, costs=1.0):
        super().__init__(env)
        self.factors = rewards, costs

    def step(self, action):
        observation, reward, *ends, info = self.env.step(action)
        cost = self.factors[1] * info.get("cost", 0)
        return observation, self.factors[0] * reward, *ends, {"cost": cost}


class SpeedLimit(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"cost": float(info["x_velocity"] > 3.2)}


class Uneven(gym.Wrapper):
    """A remote CartPole: most steps wait 5 ms, and 15% wait 50 ms. `waited` adds that up."""

    def __init__(self, reset_seconds=0.0):
        super().__init__(gym.make("CartPole-v1"))
        self.reset_seconds, self.waited, self.delays = reset_seconds, 0.0, np.random.default_rng()

    def wait(self, seconds):
        time.sleep(seconds)
        self.waited += seconds

    def reset(self, **arguments):
        self.wait(self.reset_seconds)
        return self.env.reset(**arguments)

    def step(self, action):
        self.wait(0.05 if self.delays.random() < 0.15 else 0.005)
        return self.env.step(action)


_LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]


def win_or_block(observation):
    """For tic-tac-toe: complete a line, or else block one, or else take the first free cell."""
    cells, free = observation["observation"].reshape(9, 2), observation["action_mask"]
    for side, line in ((side, line) for side in (0, 1) for line in _LINES):
        if cells[line, side].sum() == 2 and free[line].any():
            return line[free[line].argmax()]
    return int(free.argmax())
