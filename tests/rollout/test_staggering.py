"""Copies with long episodes are put out of phase."""

import gymnasium
import numpy as np
import pytest
from lightning import Callback

from ppo_lightning import PPOModule
from ppo_lightning.errors import PPOError
from tests.support.envs import Counter
from tests.support.games import Signal
from tests.support.running import differences, fit, fit_and_save, small

FOUR = {"n_envs": 4, "n_steps": 4, "batch_size": 16, "total_timesteps": 96}


class Clocks(Callback):
    """What each copy of a `Counter` showed at each rollout's start."""

    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, trainer, module, rollout, _):
        self.starts.append(rollout.observations.features[:16:4, 0].tolist())


def clocks(env, **options):
    module = small(env, env_options={"stagger": True, **options}, **FOUR)
    fit(module, watcher := Clocks())
    return watcher.starts, module.live_run.state


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_each_copy_starts_over_once_and_only_whole_episodes_are_logged(vectorization):
    starts, state = clocks(lambda: Counter(18), vectorization=vectorization)
    assert starts == [
        [0, 0, 0, 0],
        [4, 0, 4, 4],
        [8, 4, 0, 8],
        [12, 8, 4, 0],
        [16, 12, 8, 4],
        [2, 16, 12, 8],
    ]
    assert [(one["length"], one["return"]) for one in state.recent_episodes] == [(18, 18)] * 2
    assert state.env_steps == 96


def test_an_envpool_is_staggered_too():
    class Starts(Callback):
        def on_train_batch_start(self, trainer, module, rollout, _):
            velocities = rollout.observations.features[:16:4, 3:]
            at_rest.append((velocities.abs() < 0.05).all(1).tolist())
            firsts.append(rollout.reward_grid.first[0].tolist())

    at_rest, firsts, options = [], [], {"stagger": True, "vectorization": "envpool"}
    module = small("CartpoleSwingup-v1", env_options=options, network={"log_std_init": 3}, **FOUR)
    fit(module, Starts(), max_epochs=4)
    assert firsts == [[True] * 4, *np.eye(4, dtype=bool)[1:].tolist()]
    # A new episode starts at rest, and in the others the cart has been pushed.
    assert np.array(at_rest)[np.array(firsts)].all() and np.mean(at_rest) < 0.8


def test_episodes_that_fit_in_a_rollout_are_left_alone():
    assert clocks(lambda: Counter(3))[0] == [[t % 3] * 4 for t in range(0, 24, 4)]


def test_copies_that_are_out_of_phase_are_left_alone():
    # The first is only probed.
    lengths = iter([9, 100, 3, 7, 11])
    starts, _ = clocks(lambda: Counter(next(lengths)))
    assert starts[3] == [12, 12 % 3, 12 % 7, 12 % 11]


class FailsItsSecondReset(Counter):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        if self.resets == 2:
            raise OSError("the simulator fell over")
        return super().reset(**options)


def test_a_reset_that_fails_is_a_restart_like_any_other():
    starts, state = clocks(lambda: FailsItsSecondReset(100), max_restarts=3)
    assert (starts[3], state.restarts) == ([12, 8, 4, 0], 3)
    with pytest.raises(OSError, match="step 4 of environment 1"):
        clocks(lambda: FailsItsSecondReset(100))


@pytest.mark.parametrize("rollouts", [1, 2])
def test_it_resumes_exactly_with_memory(engine, rollouts):
    def module():
        more = {"env_options": {"stagger": True}, "network": {"memory": "gru"}, "engine": engine}
        return small("Pendulum-v1", **FOUR, **more)

    whole = fit_and_save(module(), "whole")
    half = fit_and_save(part := module(), "parts", max_epochs=rollouts)
    collector_state = part.live_run.state.collector_states[0]
    assert np.asarray(collector_state["first"]).tolist() == [env == rollouts for env in range(4)]
    assert not differences(whole, fit_and_save(module(), "parts", ckpt_path=half))


def test_copies_are_staggered_again_after_a_resume_that_resets_them_all():
    def module(**options):
        settings = FOUR | {"total_timesteps": 128, "env_options": {"stagger": True, **options}}
        return small(lambda: Counter(100), **settings)

    first = fit_and_save(module(replay_limit=0), "first", max_epochs=4)
    second = fit_and_save(module(), "second", watcher := Clocks(), ckpt_path=first, max_epochs=6)
    fit(module(), watcher, ckpt_path=second)
    assert watcher.starts == [[0, 0, 0, 0], [4, 0, 4, 4], [8, 4, 0, 8], [12, 8, 4, 0]]


def pendulums():
    return gymnasium.make_vec("Pendulum-v1", 2, "sync")


def test_the_preset_asks_for_it_only_where_it_can_be_done():
    assert PPOModule("Pendulum-v1").settings.env_options.stagger
    pool = {"vectorization": "envpool"}
    assert PPOModule("Pendulum-v1", env_options=pool).settings.env_options.stagger
    assert not PPOModule(pendulums).settings.env_options.stagger
    for env, how in ("CartPole-v1", "native"), (Signal, "sync"):
        with pytest.raises(PPOError, match="or a simulator with episode_length_buf"):
            fit(small(env, env_options={"stagger": True, "vectorization": how}))
