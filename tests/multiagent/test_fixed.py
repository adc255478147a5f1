"""Players that never learn."""

import numpy as np
import pytest

from ppo_lightning import PPOError, PPOModule
from tests.support.command import run
from tests.support.games import Nim, Signal
from tests.support.running import differences, fit, fit_and_save, learn, small, watch


def takes_one(observation):
    return 0


class Noted(Nim):
    moves = []

    def step(self, action):
        if self.agent_selection == "o" and action is not None:
            Noted.moves.append((self.left, action))
        super().step(action)


def test_it_learns_to_beat_a_scripted_player_whose_moves_it_never_learns_from():
    module = small(Nim, agents={"fixed": {"o": takes_one}})
    assert set(watch(module).rollouts[0].agents.tolist()) == {0}
    result = learn(Nim, 6000, agents={"fixed": {"o": takes_one}}).evaluate(20)
    assert result.mean_return == 1 and result.by_agent == {"x": 1, "o": -1}


def test_a_checkpoint_plays_as_it_predicts_throughout():
    (opponent := learn(Nim, 512)).save("opponent.ckpt")
    Noted.moves.clear()
    learn(Noted, 1024, agents={"fixed": {"o": "opponent.ckpt"}}).evaluate()
    for left, move in set(Noted.moves):
        seen = {"observation": left, "action_mask": np.int8([1, left > 1])}
        assert move == opponent.predict(seen, agent="o")[0]


@pytest.mark.parametrize(("env", "fixed"), [(Nim, {"o": "random"}), (Signal, {"teller": int})])
def test_it_resumes_exactly(env, fixed):
    settings = {"agents": {"fixed": fixed}, "total_timesteps": 384}
    whole = fit_and_save(small(env, **settings), "whole")
    half = fit_and_save(small(env, **settings), "parts", max_epochs=2)
    assert differences(whole, fit_and_save(small(env, **settings), "parts", ckpt_path=half)) == []


def test_the_command_plays_two_checkpoints_against_each_other(capsys):
    learn(Nim, 8000).save("strong.ckpt")
    small(Nim).save("weak.ckpt")
    flags = "--allow_import tests --model.evaluation.n_episodes 40"
    run(f"test --ckpt_path strong.ckpt --model.agents.fixed.x weak.ckpt {flags}")
    scores = dict(line.split(": ") for line in capsys.readouterr().out.splitlines()[1:])
    assert float(scores["  o"]) == -float(scores["  x"]) > 0


def test_a_stored_function_is_imported_only_with_permission():
    small(Nim, agents={"fixed": {"o": takes_one}}).save("run.ckpt")
    with pytest.raises(PPOError, match="allow_import"):
        PPOModule.load_from_checkpoint("run.ckpt", env=Nim).evaluate()


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"z": "random"}, "names 'z', but the agents are x, o"),
        ({"x": "random", "o": "random"}, "leaves none"),
        ({"o": "absent.ckpt"}, "Cannot read the checkpoint"),
        ({"o": lambda _: 1}, "for o, its fixed player chose 1, which the action mask forbids"),
    ],
)
def test_bad_players_name_the_cause(fixed, message):
    with pytest.raises(PPOError, match=message):
        fit(small(Nim, agents={"fixed": fixed}))


def test_an_opponent_whose_file_has_changed_is_refused():
    small(Nim).save("opponent.ckpt")
    settings = {"agents": {"fixed": {"o": "opponent.ckpt"}}, "total_timesteps": 256}
    path = fit_and_save(small(Nim, **settings), ".", max_epochs=1)
    # A load does not read the opponent, and must still pass on what it was.
    PPOModule.load_from_checkpoint(path, env=Nim).save("copy.ckpt")
    assert len(PPOModule.load_from_checkpoint("copy.ckpt", env=Nim).evaluate(2).returns) == 2
    for name in "opponent.ckpt", "other.ckpt":
        small(Nim, seed=1).save(name)
    with pytest.raises(PPOError, match=r"opponent\.ckpt has changed"):
        fit(small(Nim, **settings), ckpt_path=path)
    loaded = PPOModule.load_from_checkpoint("copy.ckpt", env=Nim)
    with pytest.raises(PPOError, match=r"opponent\.ckpt has changed"):
        loaded.evaluate(2)
    other = small(Nim, **settings | {"agents": {"fixed": {"o": "other.ckpt"}}})
    assert fit(other, ckpt_path=path).env_steps >= 256
