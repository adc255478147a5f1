"""Which episodes a score rests on, and how many steps may be taken unasked."""

import logging

import lightning
import pytest

from ppo_lightning import PPOModule
from ppo_lightning.cli import main
from tests.support.envs import Bandit, Counter
from tests.support.running import fit_and_save, small, trainer


def test_a_test_plays_other_episodes_than_those_that_chose_the_checkpoint(capsys):
    fit_and_save(module := small(Bandit, total_timesteps=256, evaluation={"every": 128}), "run")
    chosen_by = float(module.trainer.checkpoint_callback.best_model_score)
    (row,) = module.trainer.test(module, ckpt_path="best", verbose=False)
    main(["test", "--ckpt_path", "run/checkpoints/best.ckpt", "--allow_import", "tests"])
    # The rewards depend only on the episodes' seeds.
    assert module.evaluate().mean_return == chosen_by != pytest.approx(row["eval/mean_reward"])
    assert f"Mean return {row['eval/mean_reward']:.2f} over 10" in capsys.readouterr().out


def test_a_backtest_that_repeats_itself_is_one_episode():
    found = small(Counter).evaluate()
    assert found.describe() == "5.00 over one episode (all 10 were the same)"
    assert found.confidence_interval == (-float("inf"), float("inf"))


def test_different_episodes_with_one_return_are_still_several():
    found = small(lambda: Bandit(score=lambda *_: 1.0, length=3)).evaluate()
    assert found.describe() == "3.00 over 10 episodes (each had that return)"


def test_a_score_says_how_many_episodes_were_cut():
    module = small(lambda: Bandit(length=10**6), env_options={"episode_cutoff": 20})
    with pytest.warns(UserWarning, match="no time limit"):
        assert "; 10 cut at 20 steps)" in module.evaluate().describe()


class Metered(Counter):
    """Counts the steps of all its instances."""

    steps = 0

    def step(self, action):
        Metered.steps += 1
        return *super().step(action)[:4], {"cost": float(action)}


@pytest.mark.parametrize("length", [10**9, 300, 7])
@pytest.mark.parametrize("is_instance", [False, True])
@pytest.mark.parametrize("why", ["constraints", "init_from"])
def test_unasked_evaluations_take_at_most_a_tenth_of_the_budget(length, is_instance, why):
    small(Counter).save("start.ckpt")
    given = {"constraints": {"cost": 2}, "init_from": "start.ckpt"}[why]
    env = Metered(length) if is_instance else lambda: Metered(length)
    module = small(env, total_timesteps=2048, n_envs=1, n_steps=128, **{why: given})
    Metered.steps = 0
    fit_and_save(module, "run")
    assert 2048 + (length == 7) <= Metered.steps <= 2048 * 1.1
    assert PPOModule.load_from_checkpoint("run/checkpoints/best.ckpt")


def test_a_policy_that_the_budget_cannot_score_stays_the_best():
    small(Counter).save("start.ckpt")
    fit_and_save(small(lambda: Counter(100), init_from="start.ckpt"), "run")
    assert PPOModule.load_from_checkpoint("run/checkpoints/best.ckpt").env_steps == 0


def test_a_score_from_another_evaluation_is_none_to_beat():
    def run(reward, steps, **options):
        evaluation = {"every": 128, "kwargs": {"reward": reward}}
        return fit_and_save(
            small(Counter, total_timesteps=steps, evaluation=evaluation), ".", **options
        )

    run(1.0, 256, ckpt_path=run(9.0, 128))
    assert PPOModule.load_from_checkpoint("checkpoints/best.ckpt").env_steps == 256


def test_the_score_that_stopped_a_run_is_not_given_as_its_estimate(caplog):
    class Stopped(lightning.Callback):
        def on_train_end(self, trainer, module):
            self.score = float(trainer.callback_metrics["eval/mean_reward"])

    evaluation = {"every": 128, "target_return": 0}
    with caplog.at_level(logging.INFO):
        trainer(stopped := Stopped()).fit(
            small(Bandit, total_timesteps=10_000, evaluation=evaluation)
        )
    assert caplog.messages[-1].startswith("The final policy scores 0.")
    assert f"{stopped.score:.5g}" not in caplog.messages[-1]
