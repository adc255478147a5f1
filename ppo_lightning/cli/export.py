"""The `ppo-lightning export` command, which writes a policy as a standalone file."""

from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    """Add the options of `export` to its parser."""
    parser.add_argument(
        "--output", default="policy.onnx", help="The .onnx, .pt2, .py or .c file to write."
    )
    parser.add_argument("--agent", help="With several agents, the one to export.")
    parser.add_argument(
        "--probabilities",
        action="store_true",
        help="Also output each discrete action's probability.",
    )
    parser.add_argument(
        "--unfamiliar",
        action="store_true",
        help="In .onnx and .pt2, also output a flag for an observation unlike those of training.",
    )
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    """Load the checkpoint, and export its policy to `--output`."""
    from ppo_lightning.cli.launch.modules import loaded_module

    with loaded_module(options, given) as module:
        module.export(
            options.output,
            agent=options.agent,
            probabilities=options.probabilities,
            unfamiliar=options.unfamiliar,
        )
    print(f"Wrote {options.output}")
