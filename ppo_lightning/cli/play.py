"""The `ppo-lightning play` command, which shows a policy in the environment's own window."""

from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    """Add the options of `play` to its parser."""
    parser.add_argument("--n_episodes", type=int, default=3, help="Episodes to show.")
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    """Render episodes of the checkpoint's policy, and print each one's return and length."""
    from ppo_lightning.cli.launch.modules import loaded_module
    from ppo_lightning.run.evaluator import PolicyEvaluator

    with loaded_module(options, given) as module:
        result = PolicyEvaluator(module.live_run).show(
            list(module.group_policies.values()), options.n_episodes
        )
    for number, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"Episode {number}: return {total:.2f} in {length:,} steps")
