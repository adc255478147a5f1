"""A teacher labels the states that its student visits, and fades."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from benchmarks.robots import Robots
from ppo_lightning import PPOError, PPOModule
from tests.support.command import CARTPOLE, LAST, RUN, run
from tests.support.envs import UNIT, Bandit, Recall
from tests.support.running import differences, fit, fit_and_save, learn, save, small, watch

GRID = np.linspace(-0.8, 0.8, 9, dtype=np.float32)[:, None]
# Only the teacher's steps move the actor.
TAUGHT = {"total_timesteps": 2048, "learning_rate": 1e-9}


class Mirrored(Bandit):
    """Pays for matching `truth`, of which `sensor` is the negative."""

    def __init__(self):
        super().__init__(Dict(sensor=UNIT, truth=UNIT), UNIT, self.score)

    def score(self, seen, action):
        return -abs(seen["truth"][0] - action[0])

    def observe(self):
        truth = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"sensor": -truth, "truth": truth}


@pytest.fixture
def teacher():
    return learn(Mirrored, 2048, network={"critic_only_keys": ["sensor"]})


@pytest.mark.parametrize(
    "hiding",
    [{"network": {"actor_keys": ["sensor"]}}, {"env_options": {"ignore_keys": ["truth"]}}],
)
def test_a_student_acts_as_its_teacher_from_other_keys(teacher, hiding):
    student = fit(small(Mirrored, demonstrations=teacher, **TAUGHT | hiding))
    expected = teacher.predict({"truth": GRID})[0]
    assert np.ptp(expected) > 1
    assert student.predict({"sensor": -GRID})[0] == pytest.approx(expected, abs=0.1)


def test_memory_and_masks_pass_from_teacher_to_student():
    teacher = learn(Recall, 6000, network={"memory": "gru"})
    assert teacher.evaluate().mean_return == 1
    student = small(Recall, demonstrations=teacher, network={"memory": "lstm"}, **TAUGHT)
    assert fit(student).evaluate().mean_return == 1


def test_the_teacher_fades_and_ppo_then_overrules_it():
    module = small(
        lambda: Bandit(score=lambda _, action: action[0]),
        demonstrations=lambda _: [0.5],
        total_timesteps=4096,
        learning_rate=1e-3,
    )
    weights = [row.get("train/teacher_weight", 0) for row in watch(module).metrics]
    assert weights[:2] == [1, pytest.approx(15 / 16)]
    assert module.predict([0.0])[0][0] > 0.7


def test_a_function_labels_in_a_batched_simulator():
    module = small(Robots(8), demonstrations=lambda seen: np.full(12, 0.5), **TAUGHT)
    seen = watch(module).rollouts[3].observations.features
    assert module.predict(seen)[0].mean() == pytest.approx(0.5, abs=0.05)


def test_a_resume_is_exact_and_needs_no_teachers_file(tmp_path):
    path = save(fit(small(Recall, network={"memory": "gru"})))

    def module():
        return small(Recall, demonstrations=path, total_timesteps=1024)

    whole, half = fit_and_save(module(), "whole"), fit_and_save(module(), "parts", max_epochs=2)
    (tmp_path / path).unlink()
    assert differences(whole, fit_and_save(module(), "parts", ckpt_path=half)) == []
    stored = torch.load(whole, weights_only=True)["ppo_lightning"]["run"]["features"]["teacher"]
    assert "checkpoint" not in stored


def test_the_command_takes_a_run_as_the_teacher():
    run(CARTPOLE)
    run(f"{CARTPOLE} --model.demonstrations {RUN}")
    student = PPOModule.load_from_checkpoint(str(LAST).replace("v1_1", "v1_2"))
    assert "teacher" in student.live_run.state.features


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Bandit(Dict(sensor=UNIT)), "The teacher sees .*truth"),
        (lambda: Bandit(Mirrored().observation_space, Box(-1, 1, (2,))), "the teacher"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(env, message):
    with pytest.raises(PPOError, match=message):
        fit(small(env, demonstrations=small(Mirrored)))
