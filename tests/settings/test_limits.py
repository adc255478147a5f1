"""Past a stated limit, input is refused before anything large is made."""

import resource

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Sequence
from gymnasium.wrappers import TransformObservation
from pettingzoo import ParallelEnv

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Rules
from tests.support.processes import in_new_process
from tests.support.running import fit, small


class Crowd(ParallelEnv):
    possible_agents, metadata = list(range(300)), {}

    def observation_space(self, agent):
        return UNIT

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return {agent: np.zeros(1) for agent in self.agents}, {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Bandit, {"evaluation": {"n_episodes": 1e12}}, "n_episodes .* from 1 to 1,000,000"),
        (Bandit, {"network": {"hidden_sizes": [1] * 10**6}}, r"at most 1,000 items.{,400}$"),
        (Bandit, {"seed": 10**5000}, "seed must be .* thousands of digits"),
        (lambda: Bandit(UNIT, Discrete(2**24)), {}, "the limit is 4,194,304"),
        (lambda: Bandit(UNIT, MultiDiscrete([10**6] + [2] * 99)), {}, "the limit is 4,194,304"),
        (Crowd, {"agents": {"critic": "central"}}, "limit is 256 agents"),
    ],
)
def test_a_module_past_a_limit_is_not_made(env, settings, message):
    with pytest.raises(PPOError, match=message):
        PPOModule(env, **settings)


def test_too_many_masks_are_refused_at_the_first_reset():
    with pytest.raises(PPOError, match="200,000 actions for 20,480 steps pass the limit"):
        sizes = {"n_envs": 40, "n_steps": 512, "network": {"hidden_sizes": [2]}}
        fit(PPOModule(lambda: Rules(n=200_000), **sizes))


def test_evaluate_has_the_same_limit():
    with pytest.raises(PPOError, match="from 1 to 1,000,000"):
        small().evaluate(10**12)


def fit_large_sets(settings, megabytes):
    def env(size):
        elements, space = np.ones((size, 8), np.float32), Sequence(Box(0, 1, (8,)), stack=True)
        return lambda: TransformObservation(Bandit(), lambda _: elements, space)

    # Threads and kernels take their share of the address space first.
    fit(small(env(2), engine=settings["engine"]))
    room = psutil.Process().memory_info().vms + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    return fit(small(env(50_000), total_timesteps=1, n_epochs=1, **settings)).env_steps


NARROW = {"sets": {"hidden_size": 1}, "n_envs": 1}


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the limit")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "torch", "n_envs": 16}, "800,000 elements of observation needs at least"),
        ({"engine": "fused"}, "elements needs at least"),
        ({"engine": "torch", **NARROW, "n_steps": 512}, "A rollout of observation needs at least"),
        # No lower bound foresees this one.
        (
            {"engine": "torch", "n_envs": 1, "n_steps": 1, "sets": {"hidden_size": 256}},
            "more memory than",
        ),
    ],
)
def test_sets_past_the_processs_own_limit_are_refused(settings, message):
    with pytest.raises(PPOError, match=message):
        in_new_process(fit_large_sets, settings, 300)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the limit")
def test_large_sets_that_fit_are_not_refused():
    assert in_new_process(fit_large_sets, {"engine": "torch", **NARROW, "n_steps": 4}, 300) == 4
