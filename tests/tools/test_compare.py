import csv
import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from scipy import stats

from ppo_lightning import PPOError, PPOModule, compare
from ppo_lightning.algorithm.seeds import RandomStream, spawn_seeds
from ppo_lightning.tools.search.scores import Comparison
from ppo_lightning.update import preset
from tests.support.command import run, settings_of
from tests.support.games import Nim, Signal
from tests.support.running import SMALL, fit, read_rows
from tests.support.wages import MODEL, Paid, Troubled

CARTPOLE = {"env": "CartPole-v1", **SMALL, "evaluation": {"n_episodes": 3}}

pytestmark = pytest.mark.usefixtures("forked_workers")


def write(name, **settings):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(yaml.safe_dump({"model": CARTPOLE | settings}))


def scores_in(folder):
    with Path(folder, "scores.csv").open() as file:
        return {(row["config"], row["seed"]): row["mean_return"] for row in csv.DictReader(file)}


def test_the_command_scores_what_a_fit_would_and_resumes(capsys, refusal):
    write("a.yaml")
    write("=b.yaml", learning_rate=0.01)
    run("compare a.yaml =b.yaml --seeds 1 --out found")
    trained = Path("found/a/seed_0/checkpoints/last.ckpt").stat().st_mtime_ns
    # As if the run had been killed before it was scored.
    Path("found/_b/seed_0/score.json").unlink()
    run("compare a.yaml =b.yaml --seeds 2 --out found --jobs 2")

    assert Path("found/a/seed_0/checkpoints/last.ckpt").stat().st_mtime_ns == trained
    expected = {
        (name, str(seed)): str(fit(PPOModule(**config | {"seed": seed})).evaluate().mean_return)
        for name, config in {"a": CARTPOLE, "'=b": CARTPOLE | {"learning_rate": 0.01}}.items()
        for seed in range(2)
    }
    assert scores_in("found") == expected
    assert Path("found/table.md").read_text() in capsys.readouterr().out
    assert Path("found/curves.png").read_bytes().startswith(b"\x89PNG")
    write("a.yaml", gamma=0.9)
    assert "holds runs of other settings" in refusal("compare a.yaml --out found")


def test_a_rule_plays_the_same_episodes_and_a_run_may_diverge():
    wild = {"learning_rate": 1e30, "max_grad_norm": None, "network": {"activation": "relu"}}
    configs = {"ppo": CARTPOLE, "wild": CARTPOLE | wild, "lean": lambda seen: int(seen[2] > 0)}
    found = compare(configs, seeds=1)

    lengths, env = [], gymnasium.make("CartPole-v1")
    for seed in spawn_seeds(3, 0, RandomStream.EVALUATION):
        (seen, _), ended = env.reset(seed=seed), False
        lengths.append(0)
        while not ended:
            seen, _, ended, _, _ = env.step(int(seen[2] > 0))
            lengths[-1] += 1
    assert found.scores["lean"] == [pytest.approx(np.mean(lengths))]
    assert scores_in("comparison")["wild", "0"] == "" and "1 of 1 diverged" in str(found)


def test_the_estimates_are_interquartile_means_with_paired_intervals():
    scores = np.random.default_rng(0).normal(0, 100, 12)
    found = Comparison(range(12), {"a": scores, "b": scores + 1})
    value, low, high = found.estimate("a")
    assert value == pytest.approx(stats.trim_mean(scores, 0.25)) and low + 10 < value < high - 10
    other = scores + np.random.default_rng(1).normal(1, 0.1, 12)
    paired = Comparison(range(12), {"a": scores, "b": other}).difference("b", "a")
    assert paired[1:] == pytest.approx(stats.ttest_rel(other, scores).confidence_interval())
    assert found.difference("b", "a") == pytest.approx((1, -np.inf, np.inf))


def test_repeats_of_one_episode_give_no_interval():
    paid = MODEL | {"env_options": {"kwargs": {"wage": 121.65}}}
    found = compare({"ppo": paid, "rule": lambda seen: 0}, seeds=2)
    assert found.estimate("rule") == (121.65, -np.inf, np.inf)
    assert " to " not in str(found) and str(found).count("(the same on every seed)") == 3


class Lottery(Paid):
    """The episode's seed decides its return."""

    def reset(self, *, seed=None, options=None):
        self.wage = np.random.default_rng(seed).normal()
        return super().reset()


def test_a_run_is_not_scored_on_the_episodes_that_stopped_it():
    evaluation = {"every": 1, "n_episodes": 1, "target_return": -9}
    config = MODEL | {"env": Lottery, "evaluation": evaluation}
    found = compare({"ppo": config, "rule": lambda seen: 0}, seeds=1)
    rows = read_rows("comparison/ppo/seed_0/metrics.csv")
    (stopped_by,) = (row["eval/mean_reward"] for row in rows if "eval/mean_reward" in row)
    assert found.scores["ppo"] == found.scores["rule"] != [pytest.approx(stopped_by)]


@pytest.mark.parametrize("seeds, configs", [(3, 2), (5, 2), (5, 4)])
def test_equal_configs_seem_to_differ_in_one_comparison_of_twenty(seeds, configs):
    def seem_to_differ(scores):
        found = Comparison(range(seeds), dict(enumerate(scores)))
        intervals = [found.difference(other, 0) for other in range(1, configs)]
        return any(low > 0 or high < 0 for _, low, high in intervals)

    draws = np.random.default_rng(0).normal(size=(1000, configs, seeds))
    assert 0.03 < np.mean([seem_to_differ(scores) for scores in draws]) < 0.07


def test_another_object_of_the_same_name_does_not_get_its_scores():
    def paying(wage):
        return compare({"paid": MODEL | {"env": partial(Paid, wage=wage)}}, seeds=1).scores

    assert paying(1) == {"paid": [1]}
    with pytest.raises(PPOError, match="other settings or code"):
        paying(-100)
    assert paying(1) == {"paid": [1]}


def test_a_folder_of_version_0_1_resumes_unless_it_held_an_object():
    def stored_with(env):
        Path("comparison/a/seed_0").mkdir(parents=True, exist_ok=True)
        Path("comparison/a/seed_0/score.json").write_text("7.5")
        Path("comparison/a/compared.json").write_text(json.dumps({"model": MODEL | {"env": env}}))

    stored_with(MODEL["env"])
    with pytest.warns(UserWarning, match="earlier version"):
        assert compare({"a": MODEL}, seeds=2).scores == {"a": [7.5, 0]}
    assert settings_of(Path("comparison/a/seed_1"))["preset"] is None
    spelled_out = MODEL | {"preset": None, "gamma": 0.99}
    assert compare({"a": spelled_out}, seeds=1).scores == {"a": [7.5]}
    stored_with({"not_saved": "partial"})
    with pytest.raises(PPOError, match="cannot be shown to be the same"):
        compare({"a": MODEL | {"env": partial(Paid, wage=1)}}, seeds=1)


def test_a_comparison_goes_on_as_it_began_under_another_preset(monkeypatch):
    compare({"a": MODEL}, seeds=1)
    choose = preset.choose

    def myopic(given, *rest):
        return choose(given, *rest) | ({} if given.was_given("gamma") else {"gamma": 0.5})

    monkeypatch.setattr(preset, "choose", myopic)
    for seeds in (2, 3):
        assert compare({"a": MODEL}, seeds=seeds).scores == {"a": [0] * seeds}
    first, last = (settings_of(Path(f"comparison/a/seed_{seed}")) for seed in (0, 2))
    assert last == first | {"seed": 2}
    with pytest.raises(PPOError, match="other settings"):
        compare({"a": MODEL | {"gamma": 0.7}}, seeds=1)


@pytest.mark.parametrize("game, measure", [(Signal, "mean_return"), (Nim, "against_random")])
def test_runs_with_and_without_a_pool_are_judged_by_one_measure(game, measure):
    model = {"env": game, **SMALL, "total_timesteps": 256, "engine": "torch"}
    model["evaluation"] = {"n_episodes": 41}
    configs = {name: model | {"agents": {"opponents": name}} for name in ("latest", "pool")}
    found = compare(configs, seeds=1)

    alone = {name: fit(PPOModule(**config)).evaluate() for name, config in configs.items()}
    assert alone["pool"].mean_return != alone["pool"].against_random
    assert found.scores == {name: [getattr(one, measure)] for name, one in alone.items()}
    assert Path("comparison/scores.csv").read_text().startswith(f"config,seed,{measure}\n")
    assert f"Each score is {measure}" in str(found)


def test_a_run_that_fails_is_named_and_not_stored_and_the_rest_go_on():
    Path("trouble").touch()
    configs = {
        how: MODEL | {"env": partial(Troubled, how, wage=3)}
        for how in ("nan", "kill", "exit", "no")
    }
    found = compare(configs, seeds=1, jobs=2)
    assert found.scores["no"] == [3] and str(found).count("1 of 1 failed") == 3
    assert "Seed 0 of kill failed. Its process died" in str(found)
    assert "Seed 0 of nan failed" in str(found)
    Path("trouble").unlink()
    assert compare(configs, seeds=1).scores == {how: [3] for how in configs}


def test_what_no_run_can_do_is_refused():
    with pytest.raises(PPOError, match="no_such_option"):
        compare({"a": {"model": MODEL, "trainer": {"no_such_option": 1}}}, seeds=1)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("a.yaml bad.yaml", "In bad: gamma must be"),
        ("a.yaml missing.yaml", "Cannot read missing.yaml"),
        ("a.yaml a.yaml", "given twice"),
        ("a.yaml --model.seed 3", "chooses each run's seed"),
        ("a.yaml --seeds 0", "seeds must be"),
        ("a.yaml --out a.yaml/in", "a.yaml/in: Not a directory"),
        ("a.yaml --seeds 1e12", "seeds is 1,000,000,000,000, and the limit is 1,000"),
        ("a.yaml --jobs 1e12", "the limit is 256"),
    ],
)
def test_bad_input_is_refused_before_any_run(refusal, line, cause):
    write("a.yaml")
    write("bad.yaml", gamma=2)
    assert cause in refusal(f"compare {line}")
    assert not list(Path().rglob("*.ckpt"))


def test_an_instance_is_refused():
    with pytest.raises(PPOError, match="an id or a factory"):
        compare({"one": {"env": gymnasium.make("CartPole-v1")}})
