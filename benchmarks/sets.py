"""Training on sets: beside MaskablePPO with the same networks, and as the sets grow. Linux only."""

import functools
import resource
import statistics
import time

import gymnasium
import numpy as np
import torch
from brought import Dispatch, PaddedDispatch
from torch import nn
from workers import apart, train

WORK = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10}
OURS = {"preset": None, "n_envs": 1, "update": {"recompute_advantages": False}}
OURS |= {"sets": {"choose_from": "observation"}}


class MaskedDispatch(PaddedDispatch):
    def action_masks(self):
        return np.arange(self.action_space.n) < len(self.unwrapped.jobs)


class Elementwise(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.first, self.context, self.second = (
            nn.Linear(3, 64),
            nn.Linear(context, 64),
            nn.Linear(64, 64),
        )

    def forward(self, jobs, context):
        return self.second((self.first(jobs) + self.context(context)[:, None]).relu()).relu()


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.elements = Elementwise(4)
        self.body = nn.Sequential(nn.Linear(132, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, jobs):
        there = jobs.any(2, keepdim=True)
        count = there.sum(1).clamp(min=1)
        context = torch.cat([count.log1p(), jobs.sum(1) / count], 1)
        encoded = self.elements(jobs, context) * there
        return self.body(torch.cat([context, encoded.sum(1) / count, encoded.amax(1)], 1))


class SetNetworks(nn.Module):
    """The library's own, as the `mlp_extractor` of a padded table."""

    latent_dim_pi, latent_dim_vf = 30, 64

    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.query = Pooled(), Pooled(), nn.Linear(64, 64)
        self.scorer, self.score = Elementwise(64), nn.Linear(64, 1)

    def forward_actor(self, flat):
        jobs = flat.view(len(flat), -1, 3)
        return self.score(self.scorer(jobs, self.query(self.actor(jobs))))[..., 0]

    def forward_critic(self, flat):
        return self.critic(flat.view(len(flat), -1, 3))

    def forward(self, flat):
        return self.forward_actor(flat), self.forward_critic(flat)


def maskable_ppo():
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

    class Policy(MaskableActorCriticPolicy):
        def _build_mlp_extractor(self):
            self.mlp_extractor = SetNetworks()

    torch.set_num_threads(1)
    model = MaskablePPO(Policy, MaskedDispatch(), seed=0, device="cpu", **WORK)
    model.policy.action_net = nn.Identity()
    started = time.perf_counter()
    model.learn(WORK["n_steps"])
    return WORK["n_steps"] / (time.perf_counter() - started)


class Steady(gymnasium.Env):
    """Always that many elements."""

    def __init__(self, count):
        self.observation_space, self.action_space = (
            Dispatch().observation_space,
            gymnasium.spaces.Discrete(count),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random((self.action_space.n, 3), np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action == 0), False, False, {}


def cost_of(count):
    """Seconds a step, and the peak MiB."""
    speed = train(functools.partial(Steady, count), 1, 1, **OURS, **WORK | {"n_epochs": 2})[0]
    return np.array([1 / speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])


if __name__ == "__main__":
    apart(cost_of, 1)
    pairs = [
        (apart(train, Dispatch, 3, 1, **OURS, **WORK)[0], apart(maskable_ppo)) for _ in range(3)
    ]
    ours, theirs = (statistics.median(speeds) for speeds in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(f"Dispatch: {ours:,.0f} steps/s against {theirs:,.0f}; ratios {np.round(ratios, 1)}")
    least, small, large = (apart(cost_of, count) for count in (1, 100, 1000))
    times, memory = large[0] / small[0], (large[1] - least[1]) / (small[1] - least[1])
    print(f"1,000 elements against 100: {times:.1f} times the time, {memory:.1f} times the memory")
