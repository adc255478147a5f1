"""`ppo-lightning fit`."""

from jsonargparse import Namespace

from ppo_lightning.launch.given import Given
from ppo_lightning.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser, given: Given) -> None:
    add_module_arguments(parser, given, trains=True)
    if {"-h", "--help"} & {*given.rest}:
        explanation = "Any argument of Lightning's Trainer. --print_config lists them."
        parser.add_argument("--trainer.NAME", metavar="VALUE", help=explanation)
        return
    from ppo_lightning.launch.fitting import add_trainer_arguments

    add_trainer_arguments(parser)


def run(options: Namespace, given: Given) -> None:
    from ppo_lightning.launch.fitting import prepare_fit
    from ppo_lightning.launch.modules import seeding, trust_in

    with seeding(options):
        trainer, module = prepare_fit(options, given)
        trainer.fit(module, ckpt_path=options.ckpt_path, **trust_in(options))
