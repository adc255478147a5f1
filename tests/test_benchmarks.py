"""The runner that scores tasks, and the page that it writes."""

import importlib

import pytest

from tests.support.processes import output_of, python
from tests.support.running import ROOT


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("results")


def test_the_page_shows_the_stored_scores(results):
    report = results.report
    page, rows = report.PAGE.read_text(), results.store.read_rows()
    assert report.with_tables(page, report.latest_runs(rows), rows) == page


def test_new_code_replaces_a_score_only_with_all_its_seeds(results):
    jobs = results.jobs_of("chain", "default")
    old, new = ([job | {"code": code} for job in jobs] for code in ("old", "new"))
    assert results.report.latest_runs(old + new[:-1])["chain"] == {"default": old}
    assert results.report.latest_runs(old + new)["chain"] == {"default": new}


def chain_rows(results, variant, version, code, score):
    """Made-up rows for Chain, on whose scale a return of 0.86 scores 1 and -0.07 scores 0."""
    found = {"version": version, "code": code, "scores": {"return": score}, "curve": [[1, score]]}
    return [job | found for job in results.jobs_of("chain", variant)]


def test_a_table_shows_only_tasks_with_rows_and_gives_their_seeds_and_version(results):
    rows = chain_rows(results, "default", "0.3.0", "old", 0.86)[:2]
    _, *body = results.report.returns_table(results.report.latest_runs(rows))
    assert body == [["Chain", "200,000", "0.86 ± 0", "0.86", "1.00", "2", "0.3.0", "", "", ""]]


def test_an_ablation_is_compared_with_the_default_of_its_own_version(results):
    def shown(rows):
        _, *body = results.report.ablations_table(results.report.latest_runs(rows), rows)
        return [(line[2], line[-1]) for line in body]

    changed = chain_rows(results, "no novelty bonus", "0.3.0", "a", 0)
    same_code = chain_rows(results, "default", "0.3.0", "a", 0.86)
    same_version = chain_rows(results, "default", "0.3.0", "b", 0.395)
    newer = chain_rows(results, "default", "0.4.0", "c", -0.07)
    assert shown(changed + same_code + same_version + newer) == [("1.00, 1.00, 1.00", "0.3.0")]
    assert shown(changed + same_version + newer) == [("0.50, 0.50, 0.50", "0.3.0 †")]
    assert shown(changed + newer) == []


def test_a_score_is_reused_only_for_the_same_job_and_code(results, monkeypatch, tmp_path):
    store = results.store
    monkeypatch.setattr(store, "RUNS", tmp_path)
    monkeypatch.setattr(store, "RESULTS", tmp_path / "results.jsonl")
    monkeypatch.setattr(store, "origin", lambda: {"code": "one"})
    store.RESULTS.touch()
    job = results.jobs_of("cartpole", "default")[0]
    settings = {"env": "CartPole-v1", "total_timesteps": 64, "n_steps": 16, "engine": "torch"}
    short = job | {"settings": settings}

    scores = results.run(short)
    assert [row["scores"] for row in store.read_rows()] == [scores] and scores["return"] > 0
    others = [job, short | {"seed": 1}]
    assert results.pending([short, *others]) == others
    monkeypatch.setattr(store, "origin", lambda: {"code": "another"})
    assert results.pending([short]) == [short]


def test_the_speed_benchmark_still_fits_the_library():
    how = "--only", "own networks", "--rounds", 1, "--seconds", 0.01
    table = output_of(python(ROOT / "benchmarks/speed.py", "cartpole", *how))
    assert "| SB3 |" in table and "| fused, own networks |" in table
