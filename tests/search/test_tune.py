import importlib.util
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import optuna
import psutil
import pytest
import yaml
from optuna.trial import TrialState

from ppo_lightning import PPOModule, tune
from tests.support.command import run, settings_of
from tests.support.processes import PATIENCE, python


class Paid(gymnasium.Env):
    """Pays `wage` whatever is done, so that a config's score is known."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def __init__(self, wage=0.0):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.wage, True, False, {}


MODEL = {"env": f"{__name__}:Paid", "total_timesteps": 8, "n_steps": 2, "n_epochs": 2}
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
    monkeypatch.setattr("ppo_lightning.search.study._UNPRUNED_TRIALS", 1)
    rich = MODEL | {"env_options": {"kwargs": {"wage": 9.0}}}
    assert states(config=rich, trials=2, space=WAGES) == ["COMPLETE", "PRUNED"]


def test_the_default_space_keeps_the_shape_of_the_schedule(forked_workers):
    tune(MODEL | {"learning_rate": [0, 1e-5, 0]}, trials=2, seeds=1, out="t.yaml")
    start, other = trials_in("t.db")
    assert start.user_attrs["changes"] == {} and start.params["gamma"] == "0.99"
    assert other.user_attrs["changes"]["learning_rate"] == [0, other.params["learning_rate"], 0]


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
        (WAGES, "--trials 0", "trials must be"),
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
