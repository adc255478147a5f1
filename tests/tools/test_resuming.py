"""Searches and comparisons outlive a release. Version 0.3.0 wrote `written_by_0.3` for `MODEL`."""

import contextlib
import json
import shutil
import sqlite3
import warnings
from pathlib import Path

import optuna
import pytest

from ppo_lightning import PPOError, compare, tune
from ppo_lightning.update import preset
from tests.support.command import settings_of

MODEL = {
    "env": "CartPole-v1",
    "total_timesteps": 64,
    "n_envs": 1,
    "n_steps": 32,
    "engine": "torch",
    "network": {"hidden_sizes": [4]},
    "evaluation": {"n_episodes": 2},
}
SPACE = {"gamma": [0.9, 0.95], "learning_rate": {"low": 1e-4, "high": 1e-2}}
STORAGE = "sqlite:///tuned.db"

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture
def old_folder():
    shutil.copytree(Path(__file__).with_name("written_by_0.3"), ".", dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect("tuned.db")) as database:
        database.executescript(Path("tuned.sql").read_text())


def change_the_preset(monkeypatch):
    choose = preset.choose

    def with_one_epoch(given, *rest):
        return choose(given, *rest) | ({} if given.was_given("n_epochs") else {"n_epochs": 1})

    monkeypatch.setattr(preset, "choose", with_one_epoch)


def search(model=MODEL, **changes):
    return tune(model, **{"trials": 2, "seeds": 1, "space": SPACE, "out": "tuned.yaml"} | changes)


def trial_counts():
    return [one.n_trials for one in optuna.get_all_study_summaries(STORAGE)]


def test_a_comparison_of_version_0_3_goes_on_as_it_began(old_folder, monkeypatch):
    change_the_preset(monkeypatch)
    with pytest.raises(PPOError, match="other settings"):
        compare({"a": MODEL | {"gamma": 0.5}}, seeds=1)
    with pytest.warns(UserWarning, match="earlier version"):
        scores = compare({"a": MODEL}, seeds=2).scores
    assert scores["a"][0] == 29 and not Path("comparison/a/seed_0/config.yaml").exists()
    assert settings_of(Path("comparison/a/seed_1"))["n_epochs"] == 10
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*earlier version")
        assert compare({"a": MODEL}, seeds=2).scores == scores


def test_a_search_of_version_0_3_resumes_and_reports_only_new_scores(old_folder):
    with contextlib.closing(sqlite3.connect("tuned.db")) as database, database:
        stale = json.dumps(json.dumps({"mean_return": -1}))
        update = "UPDATE study_user_attributes SET value_json = ? WHERE length(key) = 64"
        assert database.execute(update, [stale]).rowcount == 6
    with pytest.warns(UserWarning, match="earlier version"):
        found = search(trials=3)
    assert trial_counts() == [3] and min(found.comparison.scores["start"]) > 0
    assert search(trials=3).comparison.scores == found.comparison.scores


@pytest.mark.parametrize(
    ("settings", "changes", "has_ended"),
    [
        ({"total_timesteps": 32}, {}, True),
        ({"learning_rate": 5e-3}, {}, False),
        ({}, {"seeds": 2}, False),
        ({}, {"space": SPACE | {"gamma": [0.9]}}, False),
    ],
)
def test_a_search_of_version_0_3_is_not_taken_for_another(old_folder, settings, changes, has_ended):
    if not has_ended:
        Path("tuned.yaml").unlink()
    search(MODEL | settings, trials=1, **changes)
    assert trial_counts() == [2, 1]


def test_a_search_goes_on_as_it_began_under_another_preset(monkeypatch):
    search(trials=1)
    change_the_preset(monkeypatch)
    assert search(trials=1).arguments["n_epochs"] == 10 and trial_counts() == [1]


def edit_stored_settings(edit):
    """As if the release that began the comparison had had other settings."""
    record = json.loads((path := Path("comparison/a/compared.json")).read_text())
    edit(record["settings"])
    path.write_text(json.dumps(record))


def test_a_comparison_outlives_a_new_setting_and_a_new_default():
    compare({"a": MODEL}, seeds=1)
    edit_stored_settings(lambda settings: settings.pop("update.bootstrap"))
    edit_stored_settings(lambda settings: settings.update(vf_coef=0.25))
    compare({"a": MODEL}, seeds=2)
    assert settings_of(Path("comparison/a/seed_1"))["vf_coef"] == 0.25

    edit_stored_settings(lambda settings: settings.update({"network.encoder": "this.Net"}))
    with pytest.raises(PPOError, match="other settings"):
        compare({"a": MODEL}, seeds=2)


def test_a_default_may_be_spelled_out_unless_the_preset_would_then_choose_otherwise():
    scores = compare({"a": MODEL}, seeds=1).scores
    assert compare({"a": MODEL | {"vf_coef": 0.5, "seed": 7}}, seeds=1).scores == scores
    with pytest.raises(PPOError, match="other settings"):
        compare({"a": MODEL | {"gamma": 0.99}}, seeds=1)
