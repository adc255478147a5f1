"""The `ppo-lightning compare` command, which trains several configs on the same seeds."""

from argparse import Namespace
from pathlib import Path

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser
from ppo_lightning.errors import PPOError
from ppo_lightning.tools.search.limits import read_counts


def add_arguments(parser: Parser) -> None:
    """Add the options of `compare` to its parser."""
    add = parser.add_argument
    add("configs", nargs="+", help="Config files. The first is the baseline for the others.")
    add("--seeds", default=5, help="How many seeds to train each config on, counted from 0.")
    add("--out", default="comparison", help="The folder for the runs and the results.")
    add("--jobs", default=1, help="Runs to train at once.")
    parser.add_config_flag("--module", "A subclass of PPOModule, for every config.")
    parser.add_config_flag("--model.NAME", "Any setting of fit, to change in every config.")


def run(options: Namespace, given: MergedConfig) -> None:
    """Compare the config files, with the flags applied to each, and print the table of scores."""
    if given.has_flag("seed"):
        raise PPOError(
            "compare chooses each run's seed. Leave --model.seed out; --seeds sets how many."
        )
    seeds, jobs = read_counts(seeds=options.seeds, jobs=options.jobs)
    from ppo_lightning.tools.comparing import names_of, run_comparison
    from ppo_lightning.tools.search.configs import RunConfig

    configs = {}
    for name, file in names_of(options.configs).items():
        (own := MergedConfig()).add_config(file)
        own.model += given.model
        own.module = given.module or own.module
        try:
            configs[name] = RunConfig.of(own)
        except PPOError as error:
            raise PPOError(f"In {file}: {error}") from error
    print(run_comparison(configs, seeds, Path(options.out), jobs))
    print(f"Wrote scores.csv, table.md and curves.png in {options.out}")
