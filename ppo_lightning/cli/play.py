"""`ppo-lightning play`."""

from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--n_episodes", type=int, default=3, help="Episodes to show.")
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    from ppo_lightning.cli.launch.modules import loaded
    from ppo_lightning.run.evaluator import PolicyEvaluator

    with loaded(options, given) as module:
        result = PolicyEvaluator(module.live_run).show(
            list(module.group_policies.values()), options.n_episodes
        )
    for number, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"Episode {number}: return {total:.2f} in {length:,} steps")
