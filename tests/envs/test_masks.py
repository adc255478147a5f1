import functools
import math
import runpy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Counter, Rules, Tamper
from tests.support.games import Signal
from tests.support.running import fit, save, small, watch, weights

CONVENTIONS = ["method", "info", "observation"]


@pytest.mark.parametrize("vectorization", ["sync", "async"])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_no_illegal_move_in_training_evaluation_or_predict(convention, vectorization, engine):
    options = {"kwargs": {"convention": convention}, "vectorization": vectorization}
    module = fit(small(Rules, n_envs=2, engine=engine, env_options=options))
    assert module.evaluate(3, deterministic=False).lengths == [5] * 3
    env, loaded = Rules(convention), PPOModule.load_from_checkpoint(save(module))
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        masks = None if convention == "observation" else env.legal
        assert env.legal[loaded.predict(observation, None, None, seed % 2, masks)[0]]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_masks_hold_in_a_vector_environment(convention, mode, engine):
    makers = [lambda n=n: gymnasium.wrappers.TimeLimit(Rules(convention), n) for n in (2, 3, 9)]
    env = VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode))
    rollout = watch(small(env, engine=engine)).rollouts[0]
    assert rollout.masks.gather(1, rollout.actions.long()).all() and rollout.masks.sum(1).max() <= 3


def test_masks_can_be_turned_off(engine):
    with pytest.raises(RuntimeError, match="illegal move"):
        fit(small(Rules, engine=engine, env_options={"action_masks": False}))


def test_three_of_eight_thousand(engine):
    module = small(functools.partial(Rules, n=8000), engine=engine, ent_coef=0.1)
    entropy = -watch(module).metrics[0]["train/entropy_loss"]
    assert entropy == pytest.approx(math.log(3), abs=0.02) and weights(module).isfinite().all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.zeros(6), "is all false for action"), (np.ones(5), "has 5 flags.*needs 6")],
)
def test_an_unusable_mask_is_named(mask, message, engine):
    env = Tamper(Rules(), 3, lambda outcome: (*outcome[:4], {"action_mask": mask}))
    with pytest.raises(PPOError, match=f"step 3 of environment 0, the action mask {message}"):
        fit(module := small(env, engine=engine))
    with pytest.raises(PPOError, match=message):
        module.predict([0], action_masks=mask)


NOT_FLAGS = {"indices": [0, 1, 2, 3], "additive": np.array([0, 0, -np.inf, 0], np.float32)}
NOT_FLAGS |= {"bytes": np.int8([0, 1, 2, 3]), "weights": np.full(4, 0.25)}
ONLY_FLAGS = "a mask holds only 0 and 1"


class Masked(gymnasium.Env):
    observation_space, action_space = UNIT, Discrete(4)

    def __init__(self, mask, convention="info"):
        self._outcome = (
            np.zeros(1, np.float32),
            {"action_mask": mask} if convention == "info" else {},
        )
        if convention == "method":
            self.action_masks = lambda: mask
        if convention == "observation":
            self.observation_space = Dict(x=UNIT, action_mask=Box(-np.inf, np.inf, (4,)))
            self._outcome = {"x": self._outcome[0], "action_mask": np.float32(mask)}, {}

    def reset(self, *, seed=None, options=None):
        return self._outcome

    def step(self, action):
        return self._outcome[0], float(action), True, False, self._outcome[1]


@pytest.mark.parametrize("kind", NOT_FLAGS)
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("place", ["sync", "async", "batch"])
def test_a_mask_that_is_not_flags_is_refused(place, convention, kind):
    env, options = functools.partial(Masked, NOT_FLAGS[kind], convention), {"vectorization": place}
    if place == "batch":
        env, options = VectorWrapper(SyncVectorEnv([env] * 2)), {}
    with pytest.raises(PPOError, match=ONLY_FLAGS):
        fit(small(env, n_envs=2, env_options=options))


@pytest.mark.parametrize("kind", NOT_FLAGS)
def test_predict_refuses_a_mask_that_is_not_flags(kind):
    module, mask = small(lambda: Masked([1] * 4)), NOT_FLAGS[kind]
    for seen, given in ([0], mask), ([[0], [0]], np.stack([np.ones(4), mask])):
        with pytest.raises(PPOError, match=ONLY_FLAGS):
            module.predict(seen, action_masks=given)
    for dtype in bool, np.int8, np.int64, np.float32:
        assert module.predict([0], action_masks=np.array([0, 0, 1, 0], dtype))[0] == 2


def test_a_games_mask_holds_only_flags():
    class Indices(Signal):
        def _show(self, heard):
            return super()._show(heard)[0], {"teller": {}, "guesser": {"action_mask": [0, 1, 2]}}

    with pytest.raises(PPOError, match=f"for guesser.*{ONLY_FLAGS}"):
        fit(small(Indices))


def test_a_mask_over_a_sets_elements_holds_only_flags():
    env = Bandit(gymnasium.spaces.Sequence(UNIT, stack=True), Discrete(8))
    module = small(env, sets={"choose_from": "observation"})
    with pytest.raises(PPOError, match=ONLY_FLAGS):
        module.predict(np.zeros((3, 1), np.float32), action_masks=[0, 1, 2])


def test_a_mask_that_only_some_infos_hold_is_refused():
    def late():
        return Tamper(Counter(), 2, lambda step: (*step[:4], {"action_mask": [1, 0]}))

    for env in late, VectorWrapper(SyncVectorEnv([late])):
        with pytest.raises(PPOError, match="which the info of reset must hold too"):
            fit(small(env))
    with pytest.raises(PPOError, match="info lacks 'action_mask'"):
        fit(small(Tamper(Rules(), 2, lambda step: (*step[:4], {}))))


def test_a_mask_may_be_nested_like_its_space(engine):
    taken, space = [], Dict(a=MultiDiscrete([2, 3]), b=UNIT, c=Discrete(2))
    env = Bandit(UNIT, space, lambda _, action: taken.append((*action["a"], action["c"])) or 0)
    env.action_masks = lambda: {"a": (np.int8([0, 1]), np.int8([1, 0, 1])), "b": None, "c": None}
    fit(small(env, engine=engine))
    assert set(taken) == {(1, 0, 0), (1, 0, 1), (1, 2, 0), (1, 2, 1)}


def test_a_policy_that_was_trained_with_masks_needs_one():
    module = PPOModule.load_from_checkpoint(save(fit(small(Rules))))
    module.export("policy.py")
    for predict in module.predict, runpy.run_path("policy.py")["predict"]:
        with pytest.raises(ValueError, match="trained with action masks.*action_masks=True"):
            predict([0])
        assert predict([0], action_masks=True) == predict([0], action_masks=[1] * 6)


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_in_stacked_frames_the_newest_mask_counts(vectorization):
    options = {"kwargs": {"convention": "observation"}, "vectorization": vectorization}
    module = fit(small(Rules, env_options=options | {"frame_stack": 3}))
    assert module.evaluate(2).lengths == [5, 5]
    seen = {
        "x": np.zeros((2, 3, 1), np.float32),
        "action_mask": np.eye(6, dtype=np.int8).reshape(2, 3, 6),
    }
    module.export("stacked.pt2")
    shipped = torch.export.load("stacked.pt2").module()(
        {k: torch.tensor(v) for k, v in sorted(seen.items())}
    )
    assert module.predict(seen)[0].tolist() == shipped.tolist() == [2, 5]
