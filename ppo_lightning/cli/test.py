"""The `ppo-lightning test` command, which evaluates a checkpoint's policy."""

from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    """Add the options of `test` to its parser."""
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    """Evaluate the checkpoint's policy, and print its mean return and any other scores."""
    from ppo_lightning.cli.launch.modules import loaded_module
    from ppo_lightning.run.evaluator import PolicyEvaluator

    with loaded_module(options, given) as module:
        result = module.evaluate(seed=PolicyEvaluator(module.live_run).test_seed())
    print(
        f"Mean return {result.describe()}"
        + ("" if result.success_rate is None else f", success rate {result.success_rate:.0%}")
    )
    scores = (
        result.info | result.costs | {str(agent): mean for agent, mean in result.by_agent.items()}
    )
    others = {"a random player": result.against_random, "the pool": result.against_pool}
    scores |= {f"against {name}": mean for name, mean in others.items() if mean is not None}
    for name, mean in scores.items():
        print(f"  {name}: {mean:.2f}")
