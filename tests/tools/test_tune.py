import hashlib
import importlib.util
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import optuna
import psutil
import pytest
import yaml
from optuna.trial import TrialState

from ppo_lightning import PPOError, PPOModule, tune
from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.scores import Comparison
from ppo_lightning.tools.tuning import Tuning
from tests.support.command import run, settings_of
from tests.support.games import Signal
from tests.support.processes import PATIENCE, python
from tests.support.running import fit
from tests.support.wages import MODEL, Paid, Troubled

WAGES = {"env_options.kwargs.wage": {"low": 1.0, "high": 2.0}}


def write(space=WAGES, **settings):
    Path("start.yaml").write_text(yaml.safe_dump({"model": MODEL | settings}))
    Path("space.yaml").write_text(space if isinstance(space, str) else yaml.safe_dump(space))


def trials_in(path):
    (name,) = optuna.get_all_study_names(storage := f"sqlite:///{path}")
    return optuna.load_study(study_name=name, storage=storage).trials


def test_a_search_survives_a_kill_and_gives_a_config_for_fit(forked_workers, capsys):
    write()
    line = "tune --config start.yaml --space space.yaml --trials 4 --seeds 2 --out tuned.yaml"
    process, deadline = python("-m", "ppo_lightning", *line.split()), time.time() + PATIENCE
    while not any("spawn_main" in str(p.cmdline()) for p in psutil.Process(process.pid).children()):
        assert process.poll() is None and time.time() < deadline, process.stdout.read()
        time.sleep(0.1)
    process.send_signal(signal.SIGKILL)
    # The pipe closes only once the workers have gone too.
    process.communicate(timeout=PATIENCE)
    run(f"{line} --jobs 2")

    lost, start, *others = trials_in("tuned.db")
    assert (lost.state, start.value, len(others)) == (TrialState.FAIL, 0, 3)
    wage = max(trial.params["env_options.kwargs.wage"] for trial in others)
    assert f"finalist 1 | {wage:.4g} " in capsys.readouterr().out
    run("fit --config tuned.yaml")
    assert settings_of(*Path("runs").iterdir())["env_options"]["kwargs"] == {"wage": wage}


class Lucky(PPOModule):
    """With `luck`, it scores high on the seeds of the trials, and low on any other."""

    def __init__(self, luck: float = 0.0, **settings):
        sign = 1 if (settings.get("seed") or 0) < 20_000 else -1
        super().__init__(**settings, env_options={"kwargs": {"wage": sign * luck}})


def test_a_winner_that_does_not_reproduce_is_not_reported(forked_workers):
    config = {"module": Lucky, "model": MODEL}
    found = tune(config, trials=3, seeds=1, space={"luck": {"low": 1, "high": 2}})
    assert found.changes == {} and "No trial was better" in str(found)
    assert found.comparison.scores["start"] == [0, 0, 0]
    assert max(found.comparison.scores["finalist 1"]) <= -1


def test_poor_trials_are_pruned_and_those_that_diverge_fail(forked_workers, monkeypatch):
    def states(**arguments):
        Path("s.db").unlink(missing_ok=True)
        tune(storage="sqlite:///s.db", **arguments)
        return [trial.state.name for trial in trials_in("s.db")]

    wild = MODEL | {"max_grad_norm": None, "network": {"activation": "relu"}, "env": "Pendulum-v1"}
    assert states(config=wild, trials=2, seeds=1, space={"learning_rate": [1e30]}) == [
        "COMPLETE",
        "FAIL",
    ]
    monkeypatch.setattr("ppo_lightning.tools.search.study._UNPRUNED_TRIALS", 1)
    rich = MODEL | {"env_options": {"kwargs": {"wage": 9.0}}}
    assert states(config=rich, trials=2, space=WAGES) == ["COMPLETE", "PRUNED"]


def test_the_default_space_keeps_the_shape_of_the_schedule(forked_workers):
    tune(MODEL | {"learning_rate": [0, 1e-5, 0], "gamma": 0.99}, trials=2, seeds=1, out="t.yaml")
    start, other = trials_in("t.db")
    assert start.user_attrs["changes"] == {} and start.params["gamma"] == "0.99"
    assert other.user_attrs["changes"]["learning_rate"] == [0, other.params["learning_rate"], 0]


def test_another_object_of_the_same_name_gets_a_search_of_its_own(forked_workers):
    def paying(wage):
        config = MODEL | {"env": lambda: Paid(wage)}
        found = tune(config, trials=1, seeds=1, space={"gamma": [0.9]}, storage="sqlite:///s.db")
        return found.comparison.scores["start"][0]

    assert [paying(1), paying(-100), paying(1)] == [1, -100, 1]
    assert len(optuna.get_all_study_names("sqlite:///s.db")) == 2


@pytest.mark.filterwarnings("ignore:.*earlier version")
def test_a_search_of_version_0_1_resumes_without_its_doubtful_divergences(forked_workers):
    old = optuna.create_study(
        storage="sqlite:///t.db", study_name="ppo-lightning-85a78a69b9e8", direction="maximize"
    )
    old.add_trial(optuna.trial.create_trial(value=0, user_attrs={"changes": {}}))
    for seed, score in {20_000: "7.5", 20_001: "nan"}.items():
        old.set_user_attr(hashlib.sha256(f"[{{}}, {seed}]".encode()).hexdigest(), score)
    for _ in range(2):
        found = tune(MODEL, trials=1, seeds=1, space=WAGES, out="t.yaml")
        assert found.comparison.scores == {"start": [7.5, 0, 0]} and len(trials_in("t.db")) == 1
        assert found.arguments["preset"] is None


class Unplugged(PPOModule):
    """With a wage, it loses its connection on a fresh seed, once for each file `*.outage`."""

    def on_fit_start(self):
        if self.settings.seed == 20_000 and self.settings.env_options.kwargs:
            for outage in Path().glob("*.outage"):
                outage.unlink()
                raise ConnectionResetError("by peer")


def test_a_finalists_fault_is_tried_again_and_never_stored(forked_workers):
    for k in range(4):
        Path(f"{k}.outage").touch()
    config = {"module": Unplugged, "model": MODEL}
    search = partial(tune, config, trials=2, seeds=1, space=WAGES, out="t.yaml")
    assert "Seed 20000 of finalist 1 failed. ConnectionResetError: by peer" in str(search())
    assert len(list(Path().glob("*.outage"))) == 1
    assert search().winner == "finalist 1"


def test_a_trial_that_kills_its_worker_fails_until_a_later_call(forked_workers, capsys):
    Path("trouble").touch()
    config = MODEL | {"env": Troubled, "env_options": {"kwargs": {"how": "no"}}}
    space = {"env_options.kwargs.how": ["kill"]}
    tune(config, trials=2, seeds=1, space=space, out="t.yaml")
    assert "Trial 1 failed. Its process died" in capsys.readouterr().out
    Path("trouble").unlink()
    tune(config, trials=2, seeds=1, space=space, out="t.yaml")
    assert [trial.state.name for trial in trials_in("t.db")] == ["COMPLETE", "FAIL", "COMPLETE"]


class Abandoned(PPOModule):
    """During the first trial, it does what a peer does to one that seems to be lost."""

    def on_fit_start(self):
        (name,) = optuna.get_all_study_names(storage := "sqlite:///t.db")
        study = optuna.load_study(study_name=name, storage=storage)
        study.set_user_attr("lost 0", True)
        study.tell(0, state=TrialState.FAIL, skip_if_finished=True)


def test_a_trial_that_a_peer_has_given_up_is_run_again(forked_workers, capsys):
    tune({"module": Abandoned, "model": MODEL}, trials=1, seeds=1, space=WAGES, out="t.yaml")
    assert "Trial 0 was given up" in capsys.readouterr().out
    assert [trial.state.name for trial in trials_in("t.db")] == ["FAIL", "COMPLETE"]


def test_trials_with_and_without_a_pool_are_judged_by_one_measure(forked_workers):
    config = MODEL | {"env": Signal, "total_timesteps": 48, "engine": "torch"}
    found = tune(config, trials=2, seeds=1, space={"agents.opponents": ["pool"]}, out="t.yaml")
    alone = fit(PPOModule(**config, seed=10_000, agents={"opponents": "pool"})).evaluate()
    assert trials_in("t.db")[1].value == alone.mean_return != alone.against_random
    assert "Each score is mean_return" in str(found)


def test_equal_configs_give_a_sure_winner_in_one_search_of_twenty():
    start = RunConfig.read(MODEL)
    entrants = {"start": {}} | {f"finalist {k}": {"n_epochs": k} for k in (1, 2, 3)}

    def is_sure(scores):
        found = Comparison(range(3), dict(zip(entrants, scores, strict=True)))
        tuning = Tuning.of(start, entrants, found)
        return bool(tuning.changes) and "may be chance" not in str(tuning)

    draws = np.random.default_rng(0).normal(size=(600, 4, 3))
    assert 0.02 < np.mean([is_sure(scores) for scores in draws]) < 0.07


@pytest.mark.parametrize(
    "start, finalist, excess, said",
    [
        ([0, 1, 2], [9, 10.1, 11], {}, "selection scores: they chose finalist 1"),
        ([5, 5, 5], [6, 6, 6], {}, "may be chance"),
        ([0, 1, 2], [9, np.nan, 9], {}, "No other trial has a score on every fresh seed"),
        ([0, np.nan, 2], [0, 1, 2], {}, "no lead over it was measured"),
        ([7, 8, 9], [0, 1, 3], {"start": [1, 1, 1]}, "no higher than the starting config's"),
    ],
)
def test_the_report_says_only_what_the_fresh_seeds_showed(start, finalist, excess, said):
    found = Comparison(range(3), {"start": start, "finalist 1": finalist}, excess=excess)
    entrants = {"start": {}, "finalist 1": {"n_epochs": 1}}
    assert said in str(Tuning.of(RunConfig.read(MODEL), entrants, found))


def test_a_trial_is_given_only_what_the_user_and_the_space_gave():
    start = RunConfig.read(MODEL | {"network": {"activation": "relu"}})
    network = start.changed({"network.hidden_sizes": [8]}).build().settings.network
    assert network.given_values().keys() == {"activation", "hidden_sizes"}


@pytest.mark.parametrize("out", ["space.yaml", "~/start.yaml", "link.yaml", "levels.yaml"])
def test_no_input_is_overwritten(out, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write(evaluation={"kwargs": {"levels": "levels.yaml"}})
    Path("levels.yaml").touch()
    Path("link.yaml").symlink_to("space.yaml")
    with pytest.raises(PPOError, match="what the search starts from"):
        tune("start.yaml", trials=1, seeds=1, space=Path("space.yaml"), out=out)


@pytest.mark.parametrize(
    "space, flags, cause",
    [
        ("gama: [0.9]", "", "Did you mean model.gamma?"),
        ("gamma: [0.9, 2]", "", "gamma must be a number from 0 to 1"),
        ("gamma: {low: 0.9, high: 0.5}", "", "low must be below high"),
        ("ent_coef: {low: 0, high: 1, log: true}", "", "above 0 where log"),
        ("gamma: {min: 0.5, max: 0.9}", "", "needs a list of choices"),
        ("gamma: []", "", "needs a list of choices"),
        ("seed: [1, 2]", "", "cannot be tuned"),
        ("", "", "space.yaml must give"),
        ("gamma: [0.9", "", "space.yaml cannot be read"),
        (WAGES, "--out start.yaml/tuned.yaml", "Cannot write"),
        (WAGES, "--out .", "Cannot write"),
        (WAGES, "--out start.yaml", "what the search starts from"),
        (WAGES, "--storage nonsense", "storage cannot be opened"),
        (WAGES, "--storage sqlite:///tuned.yaml", "is the study's storage"),
        (WAGES, "--model.seed 3", "chooses each run's seed"),
        (WAGES, "--trials 0", "trials must be"),
        (WAGES, "--trials 1e12", "the limit is 10,000"),
    ],
)
def test_bad_input_is_refused_before_the_first_trial(refusal, space, flags, cause):
    write(space)
    assert cause in refusal(f"tune --config start.yaml --space space.yaml {flags}")
    assert not list(Path().glob("*.db"))


def test_a_missing_extra_is_named(refusal, monkeypatch):
    write()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "'tune' extra" in refusal("tune --config start.yaml")
