"""`network.max_std`, a limit on the noise of continuous actions."""

import math

import pytest
import torch

from ppo_lightning import PPOError, PPOModule
from tests.support.running import differences, fit, fit_and_save, small, watch, weights


def pendulum(max_std, engine="auto", learning_rate=3e-4, **network):
    settings = {"total_timesteps": 512, "engine": engine, "learning_rate": learning_rate}
    return small("Pendulum-v1", network={"max_std": max_std, **network}, **settings)


def halving(progress):
    return 0.4 * 0.5 ** (4 * progress)


@pytest.mark.parametrize("learn_std", [True, False])
def test_actions_are_drawn_within_the_limit(engine, learn_std):
    seen = watch(pendulum([0.9, 0.5, 0.1], engine, learning_rate=0, learn_std=learn_std))
    # The limits are 0.9, 0.7, 0.5 and 0.3, and the noise starts at exp(-0.5).
    expected = [math.exp(-0.5), math.exp(-0.5), 0.5, 0.3]
    assert [row["train/std"] for row in seen.metrics] == pytest.approx(expected)
    drawn = [float(rollout.actions.std()) for rollout in seen.rollouts]
    assert drawn == pytest.approx(expected, rel=0.2)


def test_a_limit_that_is_never_reached_changes_nothing():
    assert torch.equal(weights(fit(pendulum(2))), weights(fit(pendulum(None))))


def test_it_resumes_exactly(engine):
    part = fit_and_save(pendulum(halving, engine), "parts", max_epochs=2)
    module = PPOModule.load_from_checkpoint(part, allow_import=[__name__])
    resumed = fit_and_save(module, "parts", ckpt_path=part)
    assert not differences(fit_and_save(pendulum(halving, engine), "whole"), resumed)


def test_a_stored_function_is_imported_only_when_allowed():
    part = fit_and_save(pendulum(halving), ".", max_epochs=1)
    by_preset = small("Pendulum-v1", preset="auto", total_timesteps=512)
    for module in PPOModule.load_from_checkpoint(part), by_preset:
        with pytest.raises(PPOError, match="allow_import"):
            fit(module, ckpt_path=part)
    started = small("Pendulum-v1", preset="auto", init_from=part)
    assert started.settings.network.max_std == (1.6, 1.6, 0.8, 0.08)


@pytest.mark.parametrize("limit", [0, [0.5, 0], lambda progress: 0.0])
def test_a_limit_of_0_is_refused(limit):
    with pytest.raises(PPOError, match=r"network\.max_std"):
        fit(pendulum(limit))
