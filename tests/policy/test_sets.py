"""Sets, graphs and padded tables, and actions that pick among their elements."""

import runpy

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence, Tuple
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TransformObservation
from torch import nn
from torch.utils._pytree import tree_map

from benchmarks.brought import Dispatch, Guests, PaddedDispatch, apparent_tardiness_cost
from ppo_lightning import PPOError, PPOModule
from tests.support.envs import UNIT, Bandit, Tamper
from tests.support.games import Signal
from tests.support.running import differences, fit, fit_and_save, learn, small, watch, weights
from tests.support.sets import SETS, Everything, shuffled

CHOOSING = {"choose_from": "observation"}


def stirred(module):
    """Untrained scores are nearly equal."""
    with torch.no_grad():
        for parameter in module.actor.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module


@pytest.mark.parametrize(("memory", "attention"), [(None, 1), ("lstm", 0)])
def test_the_kernels_agree_with_autograd(memory, attention):
    sets = SETS | {"attention_layers": attention}
    settings = {"sets": sets, "network": {"memory": memory}, "total_timesteps": 256}
    before = weights(small(Everything, **settings))
    fused, autograd = (
        weights(fit(small(Everything, engine=e, **settings))) for e in ("fused", "torch")
    )
    assert (fused - autograd).norm() < 0.01 * (autograd - before).norm()


@pytest.mark.parametrize("attention", [0, 1])
def test_the_order_of_the_elements_changes_neither_the_choice_nor_the_value(attention):
    sets, rng = SETS | {"attention_layers": attention, "ordered": []}, np.random.default_rng(0)
    module = stirred(fit(small(Everything, sets=sets, engine="torch")))
    for seed in range(20):
        other, sources = shuffled(seen := Everything(most=3 + seed).reset(seed=seed)[0], rng)
        ours, theirs = module.predict(seen)[0], module.predict(other)[0]
        assert {key: source[theirs[key]] for key, source in sources.items()} == {
            key: ours[key] for key in sources
        }
        assert theirs["push"] == pytest.approx(ours["push"], abs=1e-5)
        assert module.predict_value(other) == pytest.approx(module.predict_value(seen), abs=1e-4)


def test_a_learned_rule_carries_over_to_larger_sets():
    module = learn(lambda: Dispatch(3, 8), 8000, sets=CHOOSING)
    larger = Dispatch(20, 20)
    random_cost = rule_cost = our_cost = 0
    for seed in range(10):
        costs = []
        for choose in (lambda _: 0, apparent_tardiness_cost, lambda o: module.predict(o)[0]):
            seen, done, cost = larger.reset(seed=seed)[0], False, 0
            while not done:
                seen, reward, done, *_ = larger.step(choose(seen))
                cost -= reward
            costs.append(cost)
        random_cost, rule_cost, our_cost = np.add([random_cost, rule_cost, our_cost], costs)
    assert our_cost - rule_cost < 0.25 * (random_cost - rule_cost)


def test_a_padded_table_trains_as_the_set_that_it_holds():
    padded = small(PaddedDispatch, sets=CHOOSING | {"tables": ["observation"]})
    assert weights(fit(padded)).equal(weights(fit(small(Dispatch, sets=CHOOSING))))


def test_it_resumes_exactly_and_is_evaluated_at_another_size(engine):
    settings = {"sets": SETS, "engine": engine, "total_timesteps": 256}
    whole = fit_and_save(small(Everything, **settings), "whole")
    half = fit_and_save(small(Everything, **settings), "parts", max_epochs=1)
    assert not differences(
        whole, fit_and_save(small(Everything, **settings), "parts", ckpt_path=half)
    )
    larger = PPOModule.load_from_checkpoint(whole, env=lambda: Everything(most=12))
    assert larger.evaluate(2).lengths == [3, 3]


def test_a_mask_forbids_more():
    class Masked(Dispatch):
        def action_masks(self):
            return self.jobs[:, 0] >= self.jobs[:, 0].mean()

        def step(self, action):
            assert self.action_masks()[action]
            return super().step(action)

    module = fit(small(Masked, sets=CHOOSING))
    jobs = Dispatch(40, 40).reset(seed=0)[0]
    assert module.predict(jobs, action_masks=np.arange(40) == 37)[0] == 37


def test_a_batch_of_environments_may_give_sets():
    batch = VectorWrapper(SyncVectorEnv([lambda: Dispatch(2, 4)] * 2))
    (rollout,) = watch(small(batch, sets=CHOOSING, total_timesteps=1)).rollouts
    sizes = [len(one) for one in rollout.observations.sets[0][: rollout.n_samples]]
    assert (
        rollout.masks.sum(1).tolist() == sizes
        and (rollout.terminated.numpy() == np.equal(sizes, 1)).all()
    )


class Crowd(Signal):
    """The guesser also sees a set."""

    def observation_space(self, agent):
        own = super().observation_space(agent)
        return (
            own if agent == "teller" else Dict(**own, crowd=Sequence(Box(0, 1, (1,)), stack=True))
        )

    def _show(self, heard):
        observations, infos = super()._show(heard)
        observations["guesser"]["crowd"] = np.full((1 + self.t, 1), self._secret, np.float32)
        return observations, infos

    def step(self, actions):
        assert actions["guesser"] <= self.t
        return super().step(actions)


def test_an_agent_chooses_from_its_own_set_and_resumes_exactly():
    settings = {"sets": {"choose_from": "crowd"}, "total_timesteps": 256}
    whole = fit_and_save(small(Crowd, **settings), "whole")
    half = fit_and_save(small(Crowd, **settings), "parts", max_epochs=1)
    assert not differences(whole, fit_and_save(small(Crowd, **settings), "parts", ckpt_path=half))


def test_a_users_encoder_gets_padded_elements():
    class Encoder(nn.Module):
        def forward(self, graph):
            shown.append(graph)
            return (graph["elements"] * graph["present"].unsqueeze(2)).sum(1)

    shown, ones = [], np.ones((3, 1), np.float32)
    module = fit(small(Guests, sets=CHOOSING, network={"encoder": Encoder()}))
    module.predict(
        [
            GraphInstance(ones[:2], None, np.array([[1, 0]])),
            GraphInstance(ones, None, np.array([[0, 2], [2, 1]])),
        ]
    )
    assert shown[-1]["present"].tolist() == [[True, True, False], [True] * 3]
    assert shown[-1]["edge_links"].tolist() == [[[1, 0], [0, 0]], [[0, 2], [2, 1]]]
    assert shown[-1]["edges_present"].tolist() == [[True, False], [True, True]]


def test_exports_take_any_size():
    module = stirred(fit(small(Everything, sets=SETS, engine="torch")))
    module.export("policy.py")
    module.export("policy.onnx", probabilities=True)
    exported, session = runpy.run_path("policy.py"), onnxruntime.InferenceSession("policy.onnx")
    for seed in range(8):
        seen = Everything(most=2 + 3 * seed).reset(seed=seed)[0]
        inputs = {f"jobs.{key}": value for key, value in seen["jobs"].items()}
        inputs |= {f"town.map.{key}": value for key, value in seen["town"]["map"]._asdict().items()}
        inputs |= {
            "notes": np.float32(seen["notes"]).reshape(-1, 2),
            "table": seen["table"],
            "clock": seen["clock"],
        }
        outputs = session.run(
            None, {f"observation.{k}": np.array(v)[None] for k, v in inputs.items()}
        )
        for (key, expected), found in zip(module.predict(seen)[0].items(), outputs, strict=False):
            assert found[0] == pytest.approx(expected, abs=1e-4)
            assert exported["predict"](seen)[0][key] == pytest.approx(expected, abs=1e-4)
        ours = module.action_probabilities(seen)
        for theirs in outputs[-1][0], exported["action_probabilities"](seen):
            assert theirs[theirs > 0] == pytest.approx(ours[ours > 0], abs=1e-4)
    with pytest.raises(PPOError, match="cannot take sets"):
        module.export("policy.c")


def showing(make, change):
    return lambda: Tamper(make(), 2, lambda outcome: (change(outcome[0]), *outcome[1:]))


@pytest.mark.parametrize(
    ("env", "sets", "message"),
    [
        (
            showing(Dispatch, lambda jobs: jobs[:0]),
            CHOOSING,
            "observation is empty, but action must",
        ),
        (showing(Dispatch, lambda jobs: jobs.repeat(9, 0)), CHOOSING, "past the limit of action"),
        (
            showing(Dispatch, lambda jobs: jobs * np.nan),
            CHOOSING,
            "observation holds nan in element 0",
        ),
        (showing(Dispatch, lambda jobs: jobs[:, :2]), CHOOSING, "observation has shape"),
        (Dispatch, CHOOSING | {"max_elements": 9}, "past sets.max_elements, 9"),
        (
            showing(Guests, lambda g: g._replace(edge_links=np.array([[0, 99]]))),
            CHOOSING,
            "edge to node 99",
        ),
        (lambda: Bandit(Sequence(Sequence(UNIT))), {}, "a set cannot hold sets"),
        (lambda: Bandit(Dict(a=Sequence(Dict(b=Graph(UNIT, None))))), {}, "cannot hold sets"),
        (lambda: Bandit(Sequence(Box(0, 1, (0,)))), {}, "hold no numbers"),
        (
            lambda: TransformObservation(
                Bandit(), lambda x: GraphInstance(x[None], x[None], None), Graph(UNIT, UNIT)
            ),
            {},
            "has edges, and no edge_links",
        ),
        (Everything, {"ordered": ["table"]}, "names observation.table, which is no Sequence"),
        (Everything, {"ordered": ["nots"]}, "sets.ordered names 'nots'"),
        (Crowd, {"ordered": ["crow"]}, "sets.ordered names 'crow'"),
        (Crowd, {"tables": ["crow"]}, "sets.tables names 'crow'"),
        (PaddedDispatch, CHOOSING, "only if sets.tables names it"),
        (Dispatch, {"choose_from": "jobs"}, "choose from 'jobs'"),
        (Everything, {"choose_from": "jobs"}, "give a mapping"),
        (Everything, {"tables": ["clock"]}, "no 2-D Box"),
    ],
)
def test_bad_sets_name_the_cause(env, sets, message):
    with pytest.raises(PPOError, match=message):
        fit(small(env, sets=sets, engine="torch"))


def test_a_set_that_nothing_is_chosen_from_may_always_be_empty(engine):
    def env():
        space = Sequence(Box(0, 1, (2,)), stack=True)
        return TransformObservation(
            Bandit(action_space=Discrete(2), score=lambda _, action: action),
            lambda _: np.zeros((0, 2), np.float32),
            space,
        )

    module = learn(env, 1500, engine=engine)
    assert module.predict(np.zeros((0, 2), np.float32))[0] == 1


class Series(gymnasium.Env):
    """It pays for the sign of the element at `place`, in a series of 2 to 12."""

    observation_space, action_space = Sequence(UNIT, stack=True), Discrete(2)

    def __init__(self, place):
        self._place = place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seen = self.np_random.uniform(-1, 1, (self.np_random.integers(2, 13), 1)).astype("f")
        return self._seen, {}

    def step(self, action):
        return self._seen, float(action == (self._seen[self._place, 0] > 0)), True, False, {}


@pytest.mark.parametrize(("place", "engine"), [(-1, "fused"), (0, "torch")])
def test_an_end_of_a_time_series_is_learned(place, engine):
    module = learn(lambda: Series(place), 4000, engine=engine, sets={"hidden_size": 16})
    assert module.evaluate(200).mean_return > 0.9


@pytest.mark.parametrize(
    ("ordered", "matters"), [(None, {"notes"}), ([], set()), (["jobs"], {"jobs"})]
)
def test_order_matters_where_nothing_is_chosen_unless_told_otherwise(ordered, matters):
    module = small(Everything, sets=SETS | ({} if ordered is None else {"ordered": ordered}))
    numbers = np.random.default_rng(0).normal(size=(3, 2))
    seen = Everything().reset(seed=0)[0]
    seen |= {"notes": tuple(numbers), "jobs": {"kind": np.ones(3), "size": numbers}}
    backward = {"notes": seen["notes"][::-1], "jobs": {"kind": np.ones(3), "size": numbers[::-1]}}
    values = {key: module.predict_value(seen | {key: backward[key]}) for key in backward}
    assert {k for k in values if abs(values[k] - module.predict_value(seen)) > 1e-5} == matters


def test_a_users_encoder_gets_positions_apart_from_the_elements():
    class Encoder(nn.Module):
        def forward(self, series):
            shown.append(series)
            return series["elements"].sum(1)

    shown = []
    small(lambda: Series(0), network={"encoder": Encoder()}).predict(np.ones((3, 1)))
    assert shown[-1]["elements"].shape == (1, 3, 1)
    np.testing.assert_allclose(shown[-1]["positions"], [[[1, 1 / 3], [1 / 2, 1 / 2], [1 / 3, 1]]])


PAIR = Tuple([Box(-1, 1, (2,)), Discrete(3)])


def tuple_graph():
    try:
        return Graph(PAIR, PAIR)
    except (AssertionError, TypeError):
        pytest.skip("this Gymnasium has no graphs of tuples")


@pytest.mark.parametrize("kind", ["sequence", "graph"])
def test_stacked_tuples_are_read_as_stacked_dicts_are(kind):
    def as_dict(parts):
        return parts and dict(zip("ab", parts, strict=True))

    named = Dict(as_dict(PAIR.spaces))
    if kind == "graph":
        space, twin = tuple_graph(), Graph(named, named)
    else:
        space, twin = Sequence(PAIR, stack=True), Sequence(named, stack=True)

    def rename(seen):
        if kind == "graph":
            return seen._replace(nodes=as_dict(seen.nodes), edges=as_dict(seen.edges))
        return as_dict(seen)

    module = fit(small(lambda: Bandit(space), engine="torch"))
    other = fit(small(lambda: TransformObservation(Bandit(space), rename, twin), engine="torch"))
    assert weights(module).equal(weights(other))
    module.export("policy.py")
    module.export("policy.pt2")
    space.seed(0)
    batch = [space.sample() for _ in range(4)]
    expected = np.array([other.predict(rename(seen))[0] for seen in batch])
    for predict in module.predict, runpy.run_path("policy.py")["predict"]:
        np.testing.assert_allclose(predict(batch)[0], expected, atol=1e-5)
        np.testing.assert_allclose(predict(batch[0])[0], expected[0], atol=1e-5)
    given = tree_map(lambda x: torch.as_tensor(x)[None], batch[0])
    found = torch.export.load("policy.pt2").module()(given._asdict() if kind == "graph" else given)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
