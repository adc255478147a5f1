"""The censored Gaussian against SciPy's plain one."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from scipy import integrate, stats

from ppo_lightning import PPOModule
from ppo_lightning.policy.distributions import Gaussians
from tests.support.envs import Bandit
from tests.support.running import fit, small


@pytest.mark.parametrize(("mean", "std"), [(0, 1.3), (0.8, 0.2), (-3, 1), (0.1, 0.01)])
def test_each_bound_is_one_outcome_with_all_the_probability_past_it(mean, std):
    normal, limits = stats.norm(mean, std), torch.tensor([[-1.0], [1.0]])
    ours = Gaussians(torch.full((3, 1), float(mean)), torch.tensor([math.log(std)]), limits)
    atoms = np.array([normal.cdf(-1), normal.sf(1)])
    found = ours.log_prob(torch.tensor([[-1.5], [1.0], [0.1]])).exp()
    assert found.tolist() == pytest.approx([*atoms, normal.pdf(0.1)], rel=1e-4, abs=1e-30)
    inside, _ = integrate.quad(lambda x: -normal.pdf(x) * normal.logpdf(x), -1, 1, points=[0.1])
    expected = inside - sum(p * math.log(p) for p in atoms if p)
    assert ours.entropy().tolist() == pytest.approx([expected] * 3, abs=1e-4)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_dimension_without_bounds_is_a_plain_gaussian(engine):
    def trained(censors):
        space, network = Box(-np.inf, np.inf, (2,)), {"censor_actions": censors}
        module = small(
            lambda: Bandit(action_space=space), network=network, ent_coef=1, engine=engine
        )
        return fit(module).actor.state_dict()

    torch.testing.assert_close(trained(True), trained(False))


def test_a_loss_of_ones_own_sees_the_censored_distribution_on_the_fused_engine():
    seen = []

    class Looking(PPOModule):
        def loss(self, minibatch, outputs):
            own = outputs.distribution
            torch.testing.assert_close(outputs.log_probs, own.log_prob(minibatch.actions))
            torch.testing.assert_close(outputs.entropy, own.entropy())
            seen.append(outputs.entropy.max().item())
            return super().loss(minibatch, outputs)

    network = {"censor_actions": True, "log_std_init": 2}
    fit(small("Pendulum-v1", Looking, network=network, engine="fused"))
    # Without the bounds, it would be 3.4.
    assert 0 < max(seen) < math.log(4)
