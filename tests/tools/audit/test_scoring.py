"""An audit's rows and measurements, against episodes that are run by hand."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from ppo_lightning import PPOError, audit
from ppo_lightning.rollout.evaluation import episode_seeds
from ppo_lightning.tools.audit import scoring
from tests.support.controllers import Follow, acting_by, follower
from tests.support.device import on_a_stand_in
from tests.support.envs import UNIT, Bandit, Counter, Recall, Rules
from tests.support.games import Nim, Shifts, Signal
from tests.support.running import as_tested, fit, save, small, weights
from tests.support.sets import SETS, Everything
from tests.support.simulators import Mjlab

ROWS = ["nominal", "random", "delay=1", "delay=2", "noise=0.1"]


def by_hand(env, choose, seed, delay=0):
    """The return of one episode. `choose` takes an observation and a state, as `predict` does."""
    (observation, _), state, total, is_over = env.reset(seed=seed), None, 0.0, False
    waiting = [np.zeros(1, np.float32)] * delay
    while not is_over:
        action, state = choose(observation, state)
        waiting.append(action)
        observation, reward, _, is_over, _ = env.step(waiting.pop(0))
        total += reward
    return total


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_each_row_is_what_a_loop_by_hand_scores(memory):
    """The episodes outlast an evaluation's buffer, and outnumber the environments."""
    kwargs = {"turn": -0.99, "length": 105}
    module = small(Follow, n_envs=2, env_options={"kwargs": kwargs}, network={"memory": memory})
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.2)
    before = weights(module)
    result = audit(module, {"shown": [2]}, {"half": lambda x: x[:1] / 2}, n_episodes=3)

    def half(x, _):
        return x[:1] / 2, None

    expected = {
        "nominal": (module.predict, 1, 0),
        "delay=1": (module.predict, 1, 1),
        "delay=2": (module.predict, 1, 2),
        "shown=2": (module.predict, 2, 0),
        "half": (half, 1, 0),
        "half in shown=2": (half, 2, 0),
    }
    assert list(result.returns) == [*ROWS, "half", "shown=2"]
    for name, (choose, shown, delay) in expected.items():
        env, seeds = Follow(shown=shown, **kwargs), episode_seeds(3, result.seed)
        returns = [by_hand(env, choose, seed, delay) for seed in seeds]
        assert result.rows()[name].returns == pytest.approx(returns, rel=1e-4), name
    worst = result.worst_episodes[0]
    assert worst.episode_return == min(result.returns["nominal"].returns)
    again = by_hand(Follow(**kwargs), module.predict, worst.seed)
    assert again == pytest.approx(worst.episode_return, rel=1e-4)
    assert torch.equal(weights(module), before)


def test_the_episodes_are_those_of_test_and_their_length_decides_their_number(monkeypatch):
    monkeypatch.setattr(scoring, "_STEPS_PER_ROW", 500)
    module = follower({"length": 20})
    assert audit(module).returns["nominal"] == as_tested(module, 25) != module.evaluate(25)


def test_noise_and_random_actions_have_their_stated_size():
    """The targets are uniform on 0.4 to 0.6, and the noise's mean size is its std * sqrt(2/pi)."""
    returns = audit(follower({"length": 5}), n_episodes=200).returns
    expected = 0.1 * 0.2 / np.sqrt(12) * np.sqrt(2 / np.pi)
    assert returns["noise=0.1"].mean_return / 5 == pytest.approx(-expected, rel=0.1)
    # A uniform action misses a target t by (1 + t * t) / 2.
    assert returns["random"].mean_return / 5 == pytest.approx(-0.627, rel=0.06)


def test_chatter_is_the_change_that_the_next_step_undoes():
    def actions(t):
        return torch.cat([0.5 * torch.cos(torch.pi * t), t / 4 - 1, (t >= 5) * 0.5], 1)

    env = type("Three", (Counter,), {"action_space": Box(0, 10, (3,))})
    result = audit(acting_by(actions, lambda: env(length=11)), n_episodes=2)
    measured = np.array([[one.rate, one.chatter, one.at_bounds] for one in result.actions.values()])
    assert measured == pytest.approx(np.array([[0.5, 0.5, 0], [0.1, 0, 4 / 11], [0.025, 0, 0]]))
    assert result.action_rate == pytest.approx(0.625 / 3)


def test_importance_is_the_actions_change_when_an_input_is_shuffled():
    """Two uniform numbers on -1 to 1 differ by 2/3 on average, and the action's range is 2."""
    space = Dict(x=Box(-1, 1, (1, 3)), secret=UNIT)
    module = acting_by(
        lambda seen: seen["x"][:, 0] @ torch.tensor([[0.6], [0.0], [-0.3]]),
        functools.partial(Bandit, space, length=50),
        {"critic_only_keys": ["secret"]},
    )
    importance = audit(module, n_episodes=20).importance
    assert importance["x"] == pytest.approx(np.array([[0.2, 0, 0.1]]), rel=0.12)
    assert importance["secret"].tolist() == [0]


def test_importance_finds_the_part_of_an_image_that_is_read():
    env = functools.partial(Bandit, Box(0, 255, (16, 16, 3), np.uint8), Discrete(2), length=10)
    module = acting_by(lambda x: 5 * x[:, :2, 3, 12], env)
    (importance,) = audit(module, n_episodes=4).importance.values()
    assert importance.shape == (16, 16, 3)
    assert np.argwhere(importance.any(2)).tolist() == [[2, 12], [2, 13], [3, 12], [3, 13]]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Rules, {"env_options": {"vectorization": "async"}, "n_envs": 2}),
        (functools.partial(Rules, "observation"), {}),
        (Recall, {"network": {"memory": "gru"}}),
        (Everything, {"sets": SETS}),
        (Signal, {"network": {"memory": "gru"}}),
        (Nim, {"agents": {"fixed": {"o": "random"}}}),
    ],
)
def test_no_row_takes_a_forbidden_action(env, settings):
    """Each of these environments raises if it gets one."""
    module = small(env, **settings)
    result = audit(module, n_episodes=8)
    assert list(result.returns) == ROWS
    assert result.returns["nominal"].returns == module.evaluate(8, result.seed).returns


class PaidShifts(Shifts):
    """Each agent earns its action."""

    def action_space(self, agent):
        return Box(-20, 20, (1,))

    def step(self, actions):
        observations, rewards, *others = super().step(actions)
        return observations, {a: float(actions.get(a, [0])[0]) for a in rewards}, *others


def test_each_agent_has_its_own_delay_and_its_own_observation_for_a_baseline():
    """`a` acts at the times 0 to 9, `b` at 0 and 1, and `c` at 4 to 9."""
    module = acting_by(lambda seen: seen["own"][:, :1] / 20, PaidShifts)
    result = audit(module, baselines={"who": lambda seen: seen[1:]}, n_episodes=2)
    expected = {"nominal": (45, 1, 39), "delay=1": (36, 0, 30), "delay=2": (28, 0, 22)}
    for name, totals in (expected | {"who": (0, 2, 12)}).items():
        assert result.returns[name].by_agent == pytest.approx(dict(zip("abc", totals, strict=True)))
    assert result.importance["observation"][0] > 0 == result.importance["observation"][1]


@pytest.mark.parametrize("wrap", [lambda batch: batch, VectorWrapper])
def test_a_vector_environment_scores_as_single_ones_do(wrap):
    """The target is random, but a baseline's and a delay's errors are in proportion to it."""
    batch = wrap(SyncVectorEnv([functools.partial(Follow, turn=-1)] * 2))
    module = acting_by(lambda x: x[:, :1], batch)
    returns = audit(module, baselines={"half": lambda x: x[:1] / 2}, n_episodes=5).returns
    targets = np.array(returns["half"].returns) / -10
    assert ((targets > 0.4) & (targets < 0.6)).all() and len(set(targets)) == 5
    assert returns["delay=1"].returns == pytest.approx(-39 * targets)
    assert returns["delay=2"].returns == pytest.approx(-2 * targets, abs=1e-5)


class PaidMjlab(Mjlab):
    def step(self, actions):
        observations, _, *others = super().step(actions)
        return observations, actions[:, 0].clone(), *others


def test_a_simulator_on_an_accelerator_gets_late_actions_and_a_baselines():
    """The action is a tenth of the step's number, which counts from 0 to 4."""
    with on_a_stand_in() as options:
        env = functools.partial(PaidMjlab, device="cuda")
        module = acting_by(lambda seen: seen["actor"][:, :1] / 10, env, engine="torch", n_envs=4)
        fit(module, **options).to("cuda")
        rule = {"count": lambda seen: seen["actor"][:1]}
        returns = audit(module, {"limit": [3]}, rule, n_episodes=4).returns
    expected = {"nominal": 1, "delay=1": 0.6, "delay=2": 0.3, "count": 10, "limit=3": 0.3}
    assert {name: returns[name].mean_return for name in expected} == pytest.approx(expected)


def test_a_keyword_may_have_the_name_of_a_row_and_a_table_as_its_value():
    def make(delay=0, prices=None):
        return Follow(fee=delay)

    module = acting_by(lambda x: x[:, :1], make)
    result = audit(module, {"delay": [1], "prices": [np.eye(2), np.eye(3)]}, n_episodes=4)
    assert result.returns["delay=1"].mean_return == pytest.approx(-20)
    assert [one[:13] for one in result.findings if "delay=1" in one] == ["With delay=1,"]
    assert not any("delay of 1" in one for one in result.findings)
    assert "prices=#1 changed nothing" in result.notes[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"vary": {"fee": [1], "gravity": [8]}},
            "gravity=8.*keyword argument 'gravity'",
        ),
        ({"vary": {"fee": 1}}, "list of values.*maps 'fee' to 1"),
        ({"vary": {"fee": "12"}}, "list of values"),
        ({"vary": {"fee": []}}, "list of values"),
        ({"vary": {"fee": [1, 1]}}, "fee=1 twice"),
        ({"vary": ["fee"]}, "vary must be"),
        ({"baselines": {"random": abs}}, "a row of the audit"),
        ({"baselines": {"rule": 3}}, r"baselines\['rule'\] must be"),
        ({"baselines": {"rule": "no_such.function"}}, "cannot import no_such.function"),
        ({"out": "report.pdf"}, r"\.html file"),
        ({"out": "s3://bucket/report.html"}, "URL"),
        ({"n_episodes": 1}, "n_episodes must be"),
    ],
)
def test_a_bad_argument_is_refused_before_any_episode(arguments, message):
    module, resets = follower(), Follow.resets
    with pytest.raises(PPOError, match=message):
        audit(module, **arguments)
    assert Follow.resets == resets


def test_what_cannot_be_audited_is_refused_with_the_way_out():
    with pytest.raises(PPOError, match="load_from_checkpoint"):
        audit("last.ckpt")
    with pytest.raises(PPOError, match=r"module\.predict"):
        audit(follower(), baselines={"old": follower()})
    with pytest.raises(PPOError, match=r"row wide failed: action has shape \(2,\)"):
        audit(follower(), baselines={"wide": lambda x: x}, n_episodes=2)
    with pytest.raises(PPOError, match=r"length=3.*instance"):
        audit(small(Follow()), {"length": [3]})
    with pytest.raises(PPOError, match=r"n=7.*Discrete\(7\)"):
        audit(small(Rules), {"n": [7]})
    with pytest.raises(PPOError, match="Sequence"):
        batch = SyncVectorEnv([Everything])
        audit(small(batch, sets=SETS), baselines={"rule": abs})


def test_rivals_are_audited_against_a_fixed_player():
    module = fit(small(Nim))
    with pytest.raises(PPOError, match=r"agents\.fixed, such as \{o: random\}"):
        audit(module)
    fixed = {"fixed": {"o": "random"}}
    loaded = type(module).load_from_checkpoint(save(module), env=Nim, agents=fixed)
    nominal = audit(loaded, n_episodes=9).returns["nominal"]
    assert nominal.mean_return == nominal.by_agent["x"] == -nominal.by_agent["o"] != 0
