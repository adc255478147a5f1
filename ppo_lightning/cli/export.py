"""`ppo-lightning export`."""

from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--output", default="policy.onnx", help="An .onnx, .pt2, .py or .c.")
    parser.add_argument("--agent", help="With several agents, the one to export.")
    parser.add_argument(
        "--probabilities", action="store_true", help="Also give those of the categories."
    )
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    from ppo_lightning.cli.launch.modules import loaded

    with loaded(options, given) as module:
        module.export(options.output, agent=options.agent, probabilities=options.probabilities)
    print(f"Wrote {options.output}")
