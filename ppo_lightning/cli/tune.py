"""The `ppo-lightning tune` command, which searches for better hyperparameters with Optuna."""

from argparse import Namespace
from pathlib import Path

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser
from ppo_lightning.errors import PPOError
from ppo_lightning.tools.search.limits import read_counts


def add_arguments(parser: Parser) -> None:
    """Add the options of `tune` to its parser."""
    add = parser.add_argument
    add(
        "--trials",
        default=30,
        help="The total number of trials. The first is the config unchanged.",
    )
    add("--seeds", default=2, help="Seeds to train each trial on. A poor trial is pruned early.")
    add(
        "--out",
        default="tuned.yaml",
        help="The file for the best config. The Optuna study is beside it.",
    )
    add("--jobs", default=1, help="Runs to train at once.")
    add("--storage", help="The URL of a database, for several machines to share the study.")
    add("--space", help="A YAML file that gives each setting's choices, or its low and high.")
    parser.add_config_flag("--module", "A subclass of PPOModule.")
    parser.add_config_flag("--model.NAME", "Any setting of fit, to change in the config.")
    parser.takes_trainer = True


def run(options: Namespace, given: MergedConfig) -> None:
    """Run the search from the given config, write the best config and print the report."""
    if not given.model:
        raise PPOError("Name the config to start from: --config FILE.")
    if given.has_flag("seed"):
        raise PPOError(
            "tune chooses each run's seed. Leave --model.seed out; --seeds sets how many."
        )
    trials, seeds, jobs = read_counts(trials=options.trials, seeds=options.seeds, jobs=options.jobs)
    from ppo_lightning.tools.search.configs import RunConfig
    from ppo_lightning.tools.tuning import run_search

    start, out = RunConfig.of(given), Path(options.out)
    print(run_search(start, trials, seeds, out, jobs, options.storage, options.space))
    print(f"Wrote {out}")
