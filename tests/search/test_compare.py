import csv
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from scipy import stats

from ppo_lightning import PPOError, PPOModule, compare
from ppo_lightning.algorithm.seeds import Stream, spawn_seeds
from ppo_lightning.search.scores import Comparison
from tests.support.command import run
from tests.support.running import SMALL, fit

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
    for seed in spawn_seeds(3, 0, Stream.EVALUATION):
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
    assert found.difference("b", "a") == pytest.approx((1, 1, 1))


@pytest.mark.parametrize(
    "line, cause",
    [
        ("a.yaml bad.yaml", "In bad: gamma must be"),
        ("a.yaml missing.yaml", "Cannot read missing.yaml"),
        ("a.yaml a.yaml", "given twice"),
        ("a.yaml --seeds 0", "seeds must be"),
        ("a.yaml --out a.yaml/in", "Cannot write"),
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
