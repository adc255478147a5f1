from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import scipy.stats
import yaml
from lightning.pytorch.loggers import CSVLogger

from ppo_lightning import PPOError
from ppo_lightning.cli import main
from ppo_lightning.tools.plots import figures
from ppo_lightning.tools.plots.runs import find_runs
from ppo_lightning.tools.plots.summary import interquartile_mean, summarize
from tests.support.running import fit, small


def write_run(name, scores, **settings):
    (folder := Path("runs", name)).mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": {"env": "A"} | settings}))
    rows = [f"{100 * t},{score},{2 * t}\n" for t, score in enumerate(scores, 1)]
    (folder / "metrics.csv").write_text("step,score,time/time_elapsed\n" + "".join(rows) + "90")


def lines(axis):
    return {line.get_label(): line.get_xydata()[[0, -1]].tolist() for line in axis.lines}


def test_the_interquartile_mean_ignores_outliers():
    assert interquartile_mean(np.array([1000, 2, 4, -50])) == 3
    scores = np.random.default_rng(0).normal(size=(11, 3))
    assert interquartile_mean(scores) == pytest.approx(scipy.stats.trim_mean(scores, 0.25))


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_band_holds_the_true_curve_even_with_few_seeds(seeds):
    scores = np.random.default_rng(0).normal(size=(seeds, 200))
    band = summarize([(np.arange(200), curve) for curve in scores])
    assert 0.92 < np.mean((band.low < 0) & (band.high > 0)) < 0.995


def test_runs_from_before_a_setting_existed_share_a_curve_with_later_ones():
    write_run("a", [0, 1])
    write_run("b", [2, 3], network={"hidden_sizes": [64, 64]}, target_kl=None, gamma=0.99)
    (axis,) = figures.learning_curves(find_runs(["runs"]), "score", False).axes
    assert list(lines(axis)) == ["2 runs"]
    assert axis.get_ylim() == pytest.approx((0, 3), abs=0.2)


def test_a_full_disk_leaves_the_earlier_plot(refusal):
    resource = pytest.importorskip("resource")
    write_run("a", [0, 1])
    main(["plot", "runs", "--metric", "score"])
    before, limits = Path("plot.png").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = refusal("plot runs --metric score")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write plot.png" in message and Path("plot.png").read_bytes() == before


@pytest.mark.parametrize(("over_time", "start", "end"), [(False, 100, 200), (True, 2, 4)])
def test_seeds_are_grouped_by_their_settings(over_time, start, end):
    write_run("a", [0, 10, 99], gamma=0.9, seed=0)
    write_run("b", [2, 20], gamma=0.9, seed=1, evaluation={"every": 5})
    write_run("c", [5, 6], gamma=0.5, seed=0)
    write_run("d", [7, 8], env="$B^$", gamma=0.1)
    write_run("unscored", [""])
    figure = figures.learning_curves(find_runs(["runs", "runs/a"]), "score", over_time)
    assert [lines(axis) for axis in figure.axes] == [
        {
            "gamma=0.9 (2 runs)": [[start, 1], [end, 15]],
            "gamma=0.5 (1 run)": [[start, 5], [end, 6]],
        },
        {"1 run": [[start, 7], [end, 8]]},
    ]
    figures.save(figure, Path("titles.svg"))


def test_scores_of_different_evaluations_are_not_averaged():
    for split, score in {"train": 9, "test": 1}.items():
        write_run(split, [], evaluation={"every": score, "kwargs": {"split": split}})
        Path("runs", split, "metrics.csv").write_text(f"step,eval/mean_reward\n1,{score}\n")
    (axis,) = figures.learning_curves(find_runs(["runs"]), "eval/mean_reward", False).axes
    assert {label: ends[0][1] for label, ends in lines(axis).items()} == {
        "evaluation.kwargs.split=test (1 run)": 1,
        "evaluation.kwargs.split=train (1 run)": 9,
    }


def test_a_repeat_of_a_run_is_no_further_seed():
    write_run("a", [0, 2], seed=0)
    write_run("again", [0, 2, 4], seed=0)
    write_run("b", [2, 4, 6], seed=1)
    (axis,) = figures.learning_curves(find_runs(["runs"]), "score", False).axes
    assert lines(axis) == {"2 runs": [[100, 1], [300, 5]]}


def test_the_command_draws_its_own_runs_and_pythons():
    main(["fit", "--model.env=CartPole-v1", "--model.total_timesteps=5000"])
    fit(small(total_timesteps=512), logger=CSVLogger("runs"))
    main(["plot", "runs", "--x", "time"])
    main(["plot", "runs/CartPole-v1_1", "--diagnostics", "--output", "out/sheet.png"])
    assert imageio.imread("plot.png").std() > 10 and imageio.imread("out/sheet.png").std() > 10
    (run,) = find_runs(["runs/lightning_logs"])
    sheet = {axis.get_title(): axis.lines[0] for axis in figures.diagnostics([run], False).axes}
    assert sheet["entropy"].get_ydata() == pytest.approx([np.log(2)] * 4, abs=0.01)
    assert {"train/approx_kl", "train/clip_fraction", "train/explained_variance"} < set(sheet)


def test_what_cannot_be_drawn_is_named():
    with pytest.raises(PPOError, match="no run in nowhere"):
        find_runs(["nowhere"])
    write_run("a", [1])
    write_run("b", [1])
    with pytest.raises(PPOError, match="has no reward. It has: score"):
        figures.learning_curves(find_runs(["runs"]), "reward", False)
    with pytest.raises(PPOError, match="one run, not 2"):
        figures.diagnostics(find_runs(["runs"]), False)
    write_run("c", ["high"])
    with pytest.raises(PPOError, match="runs/c/metrics.csv has 'high' for score at step 100"):
        find_runs(["runs"])
