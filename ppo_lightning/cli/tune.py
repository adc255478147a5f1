"""`ppo-lightning tune`."""

from argparse import Namespace
from pathlib import Path

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser
from ppo_lightning.errors import PPOError
from ppo_lightning.tools.search.limits import read_counts


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--trials", default=30, help="Trials in all. The first is the config as it is.")
    add("--seeds", default=2, help="Seeds that score a trial. A poor one is pruned early.")
    add("--out", default="tuned.yaml", help="The best config. The study is beside it.")
    add("--jobs", default=1, help="Runs to train at once.")
    add("--storage", help="The URL of a database, for several machines to share the study.")
    add("--space", help="A YAML file that gives each setting's choices, or its low and high.")
    parser.add_given("--module", "A subclass of PPOModule.")
    parser.add_given("--model.NAME", "Any setting of fit, to change in the config.")
    parser.takes_trainer = True


def run(options: Namespace, given: MergedConfig) -> None:
    if not given.model:
        raise PPOError("Name the config to start from: --config FILE.")
    if given.has_flag("seed"):
        raise PPOError("tune chooses each run's seed. Leave --model.seed out; --seeds counts them.")
    trials, seeds, jobs = read_counts(trials=options.trials, seeds=options.seeds, jobs=options.jobs)
    from ppo_lightning.tools.search.configs import RunConfig
    from ppo_lightning.tools.tuning import run_search

    start, out = RunConfig.of(given), Path(options.out)
    print(run_search(start, trials, seeds, out, jobs, options.storage, options.space))
    print(f"Wrote {out}")
