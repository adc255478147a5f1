"""The `ppo-lightning check` command, which tests an environment with random actions."""

import sys
from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    """Add the options of `check` to its parser."""
    add_module_arguments(parser)
    parser.add_config_flag(
        "--trainer.NAME", "Accepted so that fit's flags work here too, but ignored."
    )


def run(options: Namespace, given: MergedConfig) -> None:
    """Check the environment and print the findings. Exit with status 1 if there is a problem."""
    from ppo_lightning.cli.launch.fitting import make_module
    from ppo_lightning.cli.launch.modules import checkpoint_of, seeding
    from ppo_lightning.tools.checking import check_module

    with seeding(options):
        checkpoint = checkpoint_of(options) if options.ckpt_path else None
        found = check_module(make_module(options, given, checkpoint))
    speed = f"{found.steps_per_second:,.0f} steps/s"
    print(f"Random actions: mean return {found.random_return:.5g}, {speed}.")
    print("\n".join(found.problems or ["No problem was found."]))
    if found.problems:
        sys.exit(1)
