"""The `ppo-lightning plot` command, which draws learning curves or a run's diagnostics."""

from argparse import Namespace
from pathlib import Path

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser
from ppo_lightning.errors import PPOError
from ppo_lightning.tools.plots import figures
from ppo_lightning.tools.plots.runs import find_runs


def add_arguments(parser: Parser) -> None:
    """Add the options of `plot` to its parser."""
    parser.add_argument("runs", nargs="+", help="Folders of runs, or folders that hold them.")
    parser.add_argument(
        "--output", default="plot.png", help="The .png, .svg or .pdf file to write."
    )
    parser.add_argument("--x", choices=["steps", "time"], default="steps", help="The x axis.")
    parser.add_argument("--metric", default="rollout/ep_rew_mean", help="The metric on the y axis.")
    parser.add_argument(
        "--diagnostics", action="store_true", help="Plot one run's KL, entropy, losses and so on."
    )


def run(options: Namespace, given: MergedConfig) -> None:
    """Read the runs' logged metrics, draw the figure and save it to `--output`."""
    if given.model:
        raise PPOError("plot takes no model settings: it reads them from each run's folder.")
    runs, over_time = find_runs(options.runs), options.x == "time"
    if options.diagnostics:
        figure = figures.diagnostics(runs, over_time)
    else:
        figure = figures.learning_curves(runs, options.metric, over_time)
    figures.save(figure, Path(options.output))
    print(f"Wrote {options.output}")
