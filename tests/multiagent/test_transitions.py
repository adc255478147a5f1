"""Each agent's transitions, against values worked out on paper."""

import functools
import itertools

import numpy as np
import pytest
import torch
from lightning import Callback

from ppo_lightning import PPOError, PPOModule
from tests.support.games import Nim, Scripted, Shifts, Signal
from tests.support.running import Spy, fit, small, watch, weights

PLAIN = {"observations": False, "rewards": False}


def transitions(rollout):
    """Each agent's (time, reward, time of what followed, how it ended), in order."""
    found = {}
    now, then = rollout.inputs["own"], rollout.next_inputs["own"]
    assert torch.equal(now[:, 1], rollout.agents.float()) and torch.equal(now[:, 1], then[:, 1])
    for row, agent in enumerate(rollout.agents.tolist()):
        flags = {
            "terminated": rollout.terminated,
            "truncated": rollout.truncated,
            "cut": rollout.last,
        }
        end = next((name for name, flag in flags.items() if flag[row]), "")
        step = now[row, 0].item(), rollout.rewards[row].item(), then[row, 0].item(), end
        found.setdefault(agent, []).append(step)
    return found


def played(env, n_steps, rollouts=1, cls=PPOModule, **settings):
    budget = {"n_steps": n_steps, "total_timesteps": n_steps * rollouts}
    module = small(env, cls, n_envs=1, normalize=PLAIN, **budget, **settings)
    return module, watch(module)


def game(*script, truncates=False):
    return functools.partial(Scripted, script, truncates)


def test_agents_leave_and_join(engine):
    module, watcher = played(Shifts, 10, engine=engine, env_options={"info_keys": ["steps"]})
    assert transitions(watcher.rollouts[0]) == {
        0: [(t, 1, t + 1, "truncated" * (t == 9)) for t in range(10)],
        1: [(0, 10, 1, ""), (1, 10, 2, "terminated")],
        2: [(t, 100, t + 1, "truncated" * (t == 9)) for t in range(4, 10)],
    }
    row, evaluation = watcher.metrics[0], module.evaluate(2)
    assert [row[f"rollout/return/{agent}"] for agent in "abc"] == [10, 20, 600]
    assert evaluation.by_agent == {"a": 10, "b": 20, "c": 600}
    assert evaluation.mean_return == row["rollout/ep_rew_mean"] == 210
    assert row["rollout/steps"] == evaluation.info["steps"] == pytest.approx(22 / 3)
    assert module.env_steps == 10 and evaluation.against_random is None


def test_the_losers_last_move_gets_the_loss_and_no_bootstrap(engine):
    script = game(("x", 0, 0), ("o", 0, 0), ("x", 1, -1))
    module, watcher = played(script, 5, cls=Spy, engine=engine, gamma=0.5, gae_lambda=1)
    assert transitions(watcher.rollouts[0]) == {
        0: [(0, 0, 2, ""), (2, 1, 3, "terminated")],
        1: [(1, -1, 3, "terminated")],
    }
    assert (module.estimates[0] + module.values[0]).tolist() == pytest.approx(
        [0.5, 1, -1], abs=1e-5
    )


def test_two_moves_in_a_row_flip_no_sign_and_lose_no_reward():
    _, watcher = played(game(("x", 1, 0), ("o", 2, 20), ("o", 4, 40), ("x", 8, 80)), 6)
    assert transitions(watcher.rollouts[0]) == {
        0: [(0, 7, 3, ""), (3, 8, 4, "terminated")],
        1: [(1, 20, 2, ""), (2, 120, 4, "terminated")],
    }


def test_an_open_move_is_carried_over_a_rollouts_end():
    script = game(("x", 1, 0), ("o", 2, 10), ("o", 4, 20), ("o", 8, 40), ("x", 16, 80), ("o", 0, 0))
    _, watcher = played(script, 2, rollouts=4)
    assert [transitions(rollout) for rollout in watcher.rollouts] == [
        {1: [(1, 10, 2, "cut")]},
        {0: [(0, 15, 4, "cut")], 1: [(2, 20, 3, "cut")]},
        {1: [(3, 120, 5, ""), (5, 0, 6, "terminated")]},
        {0: [(4, 16, 6, "terminated")]},
    ]


@pytest.mark.parametrize("own_limit", [True, False])
def test_at_a_time_limit_each_agent_bootstraps_from_its_own_observation(own_limit, engine):
    moves = ("x", 1, 0), ("o", 0, 2)
    script = game(*moves, truncates=True) if own_limit else game(*moves, *moves)
    options = {"max_episode_steps": None if own_limit else 2}
    settings = {"env_options": options, "gamma": 0.5, "learning_rate": 0, "engine": engine}
    module, watcher = played(script, 4 if own_limit else 2, cls=Spy, **settings)
    assert transitions(watcher.rollouts[0]) == {
        0: [(0, 1, 2, "truncated")],
        1: [(1, 2, 2, "truncated")],
    }
    x, o = module.predict_value([2, 0], agent="x"), module.predict_value([2, 1], agent="o")
    assert abs(x - o) > 0.01
    targets = module.estimates[0] + module.values[0]
    assert targets.tolist() == pytest.approx([1 + 0.5 * x, 2 + 0.5 * o], abs=1e-5)


def stacks(rollout):
    """Each agent's (times in its frames, the same in those that followed), in order."""
    found = {}
    now, then = rollout.inputs["own"], rollout.next_inputs["own"]
    for agent, before, after in zip(rollout.agents.tolist(), now, then, strict=True):
        assert {*before[:, 1].tolist(), *after[:, 1].tolist()} == {agent}
        found.setdefault(agent, []).append((before[:, 0].tolist(), after[:, 0].tolist()))
    return found


def test_an_agents_frames_begin_with_its_episode(engine):
    class Reuses(Shifts):
        arrays = {agent: np.zeros(2, np.float32) for agent in "abc"}

        def observe(self, agent):
            self.arrays[agent][:] = super().observe(agent)
            return self.arrays[agent]

    options = {"frame_stack": 3, "max_episode_steps": 6}
    _, watcher = played(Reuses, 7, engine=engine, env_options=options, agents={"critic": "central"})
    a = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5], [4, 5, 6]]
    first_step = ([0, 0, 0], [0, 0, 1])
    assert stacks(watcher.rollouts[0]) == {
        0: [*itertools.pairwise(a), first_step],
        1: [first_step, ([0, 0, 1], [0, 1, 2]), first_step],
        2: [([4, 4, 4], [4, 4, 5]), ([4, 4, 5], [4, 5, 6])],
    }
    # The state is of the present alone.
    assert watcher.rollouts[0].inputs["state"][5].tolist() == [5, 0, 0, 0, 5, 2]


def test_in_turns_an_agents_frames_are_of_its_own_turns():
    script = game(("x", 0, 0), ("o", 0, 0), ("o", 0, 0), ("x", 0, 0))
    _, watcher = played(script, 8, env_options={"frame_stack": 2})
    assert stacks(watcher.rollouts[0]) == {
        0: [([0, 0], [0, 3]), ([0, 3], [3, 4])],
        1: [([1, 1], [1, 2]), ([1, 2], [2, 4]), ([1, 1], [1, 2])],
    }


def test_the_newest_frames_mask_counts(engine):
    _, watcher = played(Nim, 200, engine=engine, env_options={"frame_stack": 2})
    (rollout,) = watcher.rollouts
    older, newest = rollout.observations.features[: rollout.n_samples, :2].T
    assert ((older > 1) & (newest == 1)).any()
    assert torch.equal(rollout.masks[:, 1], newest > 1)


def test_a_frame_of_another_shape_names_the_agent():
    env = functools.partial(Faulty, lambda env, seen, *_: seen.update(c=np.zeros(3)))
    with pytest.raises(PPOError, match=r"step 5 of environment 0, for c, .* has shape \(3,\)"):
        played(env, 10, env_options={"frame_stack": 2})


@pytest.mark.parametrize(("n_steps", "episodes"), [(1, 1), (6, 1), (7, 2)])
def test_whole_episodes_of_turns_carry_nothing(n_steps, episodes):
    script = game(("x", 1, 0), ("o", 2, 20), ("o", 4, 40), ("x", 8, 80))
    settings = {"n_steps": n_steps, "total_timesteps": 12 * episodes, "normalize": PLAIN}
    watcher = watch(small(script, n_envs=1, env_options={"whole_episodes": True}, **settings))
    whole = {
        0: [(0, 7, 3, ""), (3, 8, 4, "terminated")] * episodes,
        1: [(1, 20, 2, ""), (2, 120, 4, "terminated")] * episodes,
    }
    assert [transitions(rollout) for rollout in watcher.rollouts] == [whole, whole]
    assert watcher.series("time/total_timesteps") == [6 * episodes, 12 * episodes]


def test_each_game_finishes_its_own_episode_and_an_endless_one_is_cut(engine):
    class Timed(Shifts):
        length = 0

        def step(self, actions):
            outcome = super().step(actions)
            outcome[3].update(dict.fromkeys(outcome[3], self.t == self.length))
            return outcome

    class SetLengths(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.envs.set_attr("length", [1, 3, 0])

    options = {"whole_episodes": True, "episode_cutoff": 5}
    budget = {"n_envs": 3, "n_steps": 2, "total_timesteps": 1}
    module = small(Timed, engine=engine, normalize=PLAIN, env_options=options, **budget)
    (rollout,) = watch(module, SetLengths()).rollouts

    def until(end, reward, start=0):
        return [(t, reward, t + 1, "truncated" * (t + 1 == end)) for t in range(start, end)]

    assert transitions(rollout) == {
        0: until(1, 1) * 2 + until(3, 1) + until(5, 1),
        1: until(1, 10) * 2 + [(0, 10, 1, ""), (1, 10, 2, "terminated")] * 2,
        2: until(5, 100, start=4),
    }
    assert module.env_steps == 2 + 3 + 5


def test_the_order_of_the_dicts_does_not_matter(engine):
    settings = {"engine": engine, "agents": {"critic": "central"}}
    plain = fit(small(Shifts, **settings))
    shuffled = fit(small(Shifts, env_options={"kwargs": {"shuffles": True}}, **settings))
    assert torch.equal(weights(plain), weights(shuffled))
    assert not torch.equal(weights(plain), weights(small(Shifts, **settings)))


def test_a_central_critic_sees_the_state_or_else_everyone():
    class WithState(Shifts):
        def state(self):
            return np.array([self.t * 2.0])

    for env, at_step_5 in (Shifts, [5, 0, 0, 0, 5, 2]), (WithState, [10]):
        module, watcher = played(env, 10, agents={"critic": "central"})
        inputs = watcher.rollouts[0].inputs
        assert inputs["state"][5].tolist() == at_step_5 and inputs["agent"][5].tolist() == [1, 0, 0]
        # The actor has its own observation and its place, and nothing more.
        assert module.actor.body[0].in_features == 2 + 3
        assert module.predict([5, 0], agent="a")[0] in (0, 1)
    with pytest.raises(PPOError, match="env_state="):
        module.predict_value([5, 0], agent="a")
    values = [module.predict_value([5, 0], agent="a", env_state=[s]) for s in (0, 1)]
    assert values[0] != values[1]


class Faulty(Shifts):
    def __init__(self, spoil):
        super().__init__()
        self._spoil = spoil

    def step(self, actions):
        outcome = super().step(actions)
        if self.t == 5:
            self._spoil(self, *outcome)
        return outcome


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda env, seen, *_: seen["c"].fill(np.nan),
            "step 6 of environment 0, for c, .* holds nan",
        ),
        (lambda env, seen, *_: seen.update(c=np.zeros(3)), r"for c, .* has shape \(3,\)"),
        (
            lambda env, seen, *_: seen.pop("c"),
            "step 5 of environment 0, there is no observation for c",
        ),
        (lambda env, _, rewards, *__: rewards.update(a=np.inf), "the reward of a is inf"),
        (lambda env, *_: env.agents.remove("c"), "c has left env.agents, but is neither"),
        (lambda env, *_: env.agents.append("d"), "'d' takes part, but is not in possible_agents"),
        (
            lambda env, *outcome: outcome[4]["a"].update(action_mask=[0, 0]),
            "for a, the action mask is all false",
        ),
    ],
)
def test_a_fault_names_the_agent(spoil, message, engine):
    with pytest.raises(PPOError, match=message):
        played(functools.partial(Faulty, spoil), 10, engine=engine)


def test_an_agent_that_vanishes_from_a_game_of_turns_is_named():
    class Drops(Scripted):
        def step(self, action):
            super().step(action)
            if self.t == 2:
                self.agents = []

    with pytest.raises(PPOError, match="step 2 of environment 0, x has left env.agents"):
        played(functools.partial(Drops, [("x", 0, 0)] * 3), 4)


def test_a_reward_for_anothers_leaving_is_kept():
    class Bounty(Scripted):
        def step(self, action):
            super().step(action)
            if self.agents == ["x"]:
                self.rewards["x"] = 5

    _, watcher = played(functools.partial(Bounty, [("x", 0, 0), ("o", 1, 0)]), 4)
    assert transitions(watcher.rollouts[0])[0] == [(0, 6, 2, "terminated")]


def test_those_who_are_truncated_together_bootstrap_from_the_same_state():
    class KeepsItsData(Scripted):
        state = {}

    env = functools.partial(KeepsItsData, [("x", 0, 0), ("o", 0, 0)], truncates=True)
    _, watcher = played(env, 4, agents={"critic": "central"})
    assert watcher.rollouts[0].next_inputs["state"].tolist() == [[2, 0, 2, 1]] * 2


def test_no_state_is_needed_once_everyone_has_terminated():
    class Empties(Signal):
        def state(self):
            return np.ones(len(self.agents))

    module = fit(small(Empties, agents={"critic": "central"}))
    assert module.evaluate(2).lengths == [3, 3]


def test_a_step_of_another_form_is_explained():
    class Pooled(Shifts):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, 1.0, *rest

    with pytest.raises(PPOError, match="five dicts by agent.*'float'"):
        played(Pooled, 2)
