"""Write a checkpoint's policy as ONNX or as a torch.export program."""

from jsonargparse import Namespace

from ppo_lightning.cli.given import Given
from ppo_lightning.cli.modules import load
from ppo_lightning.cli.parser import Parser, add_module_arguments
from ppo_lightning.errors import writing


def add_arguments(parser: Parser, given: Given) -> None:
    parser.add_argument("--output", type=str, default="policy.onnx", help="An .onnx or .pt2.")
    add_module_arguments(parser, given, trains=False)


def run(options: Namespace, given: Given) -> None:
    module = load(options, given)
    with writing(options.output):
        module.export(options.output)
    print(f"Wrote {options.output}")
