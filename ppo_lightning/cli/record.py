"""The `ppo-lightning record` command, which writes a video or a GIF of a policy."""

from argparse import Namespace
from pathlib import Path

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    """Add the options of `record` to its parser."""
    parser.add_argument("--output", default="policy.mp4", help="The .mp4 or .gif file to write.")
    parser.add_argument("--n_episodes", type=int, default=1, help="Episodes to record.")
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    """Record episodes of the checkpoint's policy to `--output`."""
    from ppo_lightning.cli.launch.modules import loaded_module
    from ppo_lightning.run.evaluator import PolicyEvaluator

    path = Path(options.output)
    with loaded_module(options, given) as module:
        policies = list(module.group_policies.values())
        result = PolicyEvaluator(module.live_run).record(policies, path, options.n_episodes)
    print(f"Wrote {path}: {sum(result.lengths):,} steps, mean return {result.mean_return:.2f}")
