"""What is given at a load or a resume takes effect, and what is not given stays as it was."""

import warnings

import pytest
import torch

from ppo_lightning import PPOError, PPOModule
from tests.support.command import run
from tests.support.envs import Counter
from tests.support.running import fit, fit_and_save, small, watch, weights

AUTO = {"env": "Pendulum-v1", "preset": "auto", "n_envs": 2, "total_timesteps": 256}


def resumed(way, path, first, **changes):
    if way == "load":
        return PPOModule.load_from_checkpoint(path, **changes)
    return small(**first | changes)


@pytest.mark.parametrize("way", ["load", "new"])
def test_a_new_learning_rate_is_not_lowered_by_the_presets_feedback(way):
    small(**AUTO).save("start.ckpt")
    first = AUTO | {"init_from": "start.ckpt", "evaluation": {"n_episodes": 1}}
    path = fit_and_save(module := small(**first), ".", max_epochs=1)
    assert module.settings.update.fit_actor_rate
    seen = watch(resumed(way, path, first, learning_rate=1e-4), ckpt_path=path, max_epochs=2)
    assert seen.series("train/learning_rate") == pytest.approx([1e-4])


@pytest.mark.parametrize("way", ["load", "new"])
@pytest.mark.parametrize(
    ("first", "changes", "fits_noise", "only_if_sparse"),
    [
        ({}, {"n_epochs": 1}, True, True),
        ({}, {"ent_coef": 0.01}, False, True),
        ({}, {"network": {"log_std_init": -1}}, False, True),
        ({}, {"exploration": {"novelty": 0.3}}, True, False),
        ({}, {"exploration": {"novelty": [0.5, 0, 0]}}, True, True),
        ({}, {"exploration": {"novelty": 0.3, "only_if_sparse": True}}, True, True),
        ({"exploration": {"fit_noise": True}}, {"ent_coef": 0.01}, True, True),
    ],
)
def test_a_new_value_turns_off_only_feedback_that_the_preset_chose(
    way, first, changes, fits_noise, only_if_sparse
):
    small(**AUTO | first).save("first.ckpt")
    # Who chose what must outlast a load, to which every setting comes as an argument.
    PPOModule.load_from_checkpoint("first.ckpt").save("second.ckpt")
    module = resumed(way, "second.ckpt", AUTO, **changes)
    module.on_load_checkpoint(torch.load("second.ckpt"))
    options = module.settings.exploration
    assert (options.fit_noise, options.only_if_sparse) == (fits_noise, only_if_sparse)


@pytest.mark.parametrize("way", ["load", "command", "unfrozen", "new"])
def test_a_frozen_actor_stays_frozen_or_the_run_says_so(way, caplog):
    module = small(total_timesteps=256)
    module.actor.requires_grad_(False)
    path = fit_and_save(module, ".", max_epochs=1)
    if way == "command":
        run(f"fit --ckpt_path {path} --trainer.default_root_dir runs")
        later = PPOModule.load_from_checkpoint("runs/CartPole-v1_1")
    else:
        later = small(total_timesteps=256) if way == "new" else PPOModule.load_from_checkpoint(path)
        if way == "unfrozen":
            later.actor.requires_grad_(True)
        fit(later, ckpt_path=path)
    stays = way in ("load", "command")
    assert torch.equal(weights(later.actor), weights(module.actor)) == stays
    assert not torch.equal(weights(later.critic), weights(module.critic))
    assert ("will now be trained" in caplog.text) == (not stays)


class OwnRate(PPOModule):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class Scheduled(PPOModule):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.settings.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)]


@pytest.mark.parametrize(
    ("cls", "first", "later", "used", "warns"),
    [
        (OwnRate, {"learning_rate": 1e-5}, None, 1e-3, True),
        (OwnRate, {"learning_rate": 1e-3}, None, 1e-3, False),
        (OwnRate, {}, None, 1e-3, False),
        (OwnRate, {}, {}, 5e-4, False),
        (OwnRate, {}, {"learning_rate": 1e-5}, 1e-3, True),
        (Scheduled, {"learning_rate": 1e-4}, None, 5e-5, False),
        (Scheduled, {"learning_rate": 1e-4}, {"learning_rate": 1e-5}, 5e-5, True),
        (PPOModule, {}, {"learning_rate": 1e-5}, 1e-5, False),
    ],
)
def test_a_learning_rate_that_an_optimiser_does_not_take_is_named(cls, first, later, used, warns):
    module, path = small(cls=cls, total_timesteps=256, **first), None
    if later is not None:
        path = fit_and_save(module, ".", max_epochs=1)
        module = cls.load_from_checkpoint(path, **later)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = watch(module, ckpt_path=path)
    assert seen.series("train/learning_rate")[0] == pytest.approx(used)
    assert any("learning_rate asks for" in str(one.message) for one in caught) == warns


@pytest.mark.parametrize("evaluation", [{"kwargs": {"gravty": 1}}, {"env": "CartPole-v1"}])
@pytest.mark.parametrize("cause", ["constraints", "warm start"])
def test_an_evaluation_that_would_fail_is_refused_before_training(cause, evaluation):
    if cause == "constraints":
        module = small("Pendulum-v1", constraints={"cost": 1}, evaluation=evaluation)
    else:
        small("Pendulum-v1").save("start.ckpt")
        first = small("Pendulum-v1", init_from="start.ckpt", total_timesteps=256)
        path = fit_and_save(first, ".", max_epochs=1)
        module = PPOModule.load_from_checkpoint(path, evaluation=evaluation)
    before = module.env_steps
    with pytest.raises(PPOError, match=r"gravty|space of evaluation\.env"):
        fit(module)
    assert module.env_steps == before


def test_an_instance_takes_no_keywords_but_may_replace_a_factory_that_had_some():
    small(Counter, env_options={"kwargs": {"length": 3}}).save("run.ckpt")
    with pytest.raises(PPOError, match=r"instance, so env_options\.kwargs"):
        PPOModule.load_from_checkpoint(
            "run.ckpt", env=Counter(length=4), env_options={"kwargs": {"length": 5}}
        )
    module = PPOModule.load_from_checkpoint("run.ckpt", env=Counter(length=4))
    assert module.evaluate(1).lengths == [4]
