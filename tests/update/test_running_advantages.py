"""With `normalize.advantages` set to running, a rollout with little at stake counts for little."""

import itertools

import pytest
import torch
from gymnasium.spaces import Box, Discrete

from ppo_lightning import PPOModule
from tests.support.envs import Bandit
from tests.support.processes import on_two_ranks
from tests.support.running import differences, fit, fit_and_save, small, watch, weights

RUNNING = {"normalize": {"advantages": "running"}}
PUSH = Box(-1, 1, (1,))


class FixedAdvantages(PPOModule):
    """Its advantages are 5 ± 3 in the first rollout, and 5 ± 0.3 in the second."""

    def advantages(self, rollout, rewards, values, next_values):
        signs = torch.tensor(list(itertools.islice(itertools.cycle([1, -1]), len(values))))
        return 5 + signs * (0.3 if self.env_steps else 3.0)

    def policy_loss(self, log_ratio, advantage, clip_range):
        self.sizes.append(advantage.abs().mean().item())
        return super().policy_loss(log_ratio, advantage, clip_range)


SMALL = 0.3 / (0.98 * 9 + 0.02 * 0.09) ** 0.5


@pytest.mark.parametrize(
    ("how", "actions", "second", "ent_coef"),
    [
        (True, PUSH, 1, 0.5),
        ("running", PUSH, SMALL, 0.5 * SMALL / 0.25),
        ("running", Discrete(2), SMALL, 0.5 * SMALL / 0.25),
    ],
)
def test_small_advantages_stay_small_but_the_entropy_bonus_does_not_outweigh_them(
    how, actions, second, ent_coef, engine
):
    def make():
        return Bandit(action_space=actions, score=lambda *_: 0.0)

    sizes = {"n_envs": 2, "n_steps": 128, "batch_size": 256, "n_epochs": 1, "total_timesteps": 512}
    options = {"preset": None, "engine": engine, "normalize": {"advantages": how}}
    module = FixedAdvantages(make, ent_coef=0.5, vf_coef=0, **sizes, **options)
    module.sizes = []
    row = watch(module).metrics[-1]
    assert [module.sizes[0], module.sizes[-1]] == pytest.approx([1, second], rel=0.01)
    bonus = row["train/loss"] - row["train/policy_gradient_loss"]
    assert bonus / row["train/entropy_loss"] == pytest.approx(ent_coef, rel=0.01)


def test_both_engines_take_the_same_steps_and_other_ones_than_with_minibatch_statistics():
    fused, plain, other = (
        weights(fit(small("Pendulum-v1", total_timesteps=384, engine=engine, **settings)))
        for engine, settings in (("fused", RUNNING), ("torch", RUNNING), ("fused", {}))
    )
    assert (fused - plain).abs().max() < 1e-4 < (fused - other).abs().max()


def test_it_resumes_exactly():
    def module():
        return small("Pendulum-v1", total_timesteps=384, **RUNNING)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(module(), "parts", max_epochs=2)
    assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []


def variance_on_two_ranks(rank):
    module = small("Pendulum-v1", total_timesteps=512, engine="fused", **RUNNING)
    return fit(module, strategy="ddp", devices=2).live_run.state.advantage_variances[0]


def test_all_processes_keep_the_variance_although_one_updates_for_all():
    first, second = on_two_ranks(variance_on_two_ranks)
    assert first == second > 0
