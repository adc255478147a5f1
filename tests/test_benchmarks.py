"""The runner that scores tasks, and the page that it writes."""

import importlib

import pytest

from tests.support.running import ROOT


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("results")


def test_the_page_shows_the_stored_scores(results):
    report = results.report
    page = report.PAGE.read_text()
    assert report.with_tables(page, report.latest_runs(results.store.read_rows())) == page


def test_new_code_replaces_a_score_only_with_all_its_seeds(results):
    jobs = results.jobs_of("chain", "default")
    old, new = ([job | {"code": code} for job in jobs] for code in ("old", "new"))
    assert results.report.latest_runs(old + new[:-1])["chain"] == {"default": old}
    assert results.report.latest_runs(old + new)["chain"] == {"default": new}


def test_a_score_is_reused_only_for_the_same_job_and_code(results, monkeypatch, tmp_path):
    store = results.store
    monkeypatch.setattr(store, "RUNS", tmp_path)
    monkeypatch.setattr(store, "RESULTS", tmp_path / "results.jsonl")
    monkeypatch.setattr(store, "origin", lambda: {"code": "one"})
    store.RESULTS.touch()
    job = results.jobs_of("cartpole", "plain")[0]
    settings = {"env": "CartPole-v1", "total_timesteps": 64, "n_steps": 16, "engine": "torch"}
    short = job | {"settings": settings}

    scores = results.run(short)
    assert [row["scores"] for row in store.read_rows()] == [scores] and scores["return"] > 0
    others = [job, short | {"seed": 1}]
    assert results.pending([short, *others]) == others
    monkeypatch.setattr(store, "origin", lambda: {"code": "another"})
    assert results.pending([short]) == [short]
