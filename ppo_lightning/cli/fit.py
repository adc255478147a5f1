"""`ppo-lightning fit`."""

import sys
from argparse import Namespace

import yaml

from ppo_lightning.launch.given import Given
from ppo_lightning.launch.parser import Parser, add_module_arguments, model_section


def add_arguments(parser: Parser) -> None:
    add_module_arguments(parser)
    parser.add_given("--trainer.NAME", "Any argument of Lightning's Trainer.")
    parser.add_argument(
        "--print_config", action="store_true", help="Print every option as YAML, and exit."
    )


def run(options: Namespace, given: Given) -> None:
    from ppo_lightning.files.checkpoint.file import file_in
    from ppo_lightning.launch.fitting import prepare_fit, trainer_section
    from ppo_lightning.launch.modules import seeding, trust_in

    if options.print_config:
        config = {
            key: vars(options)[key] for key in ("seed_everything", "ckpt_path", "allow_import")
        }
        config |= {"module": given.module, "model": model_section(given), **trainer_section(given)}
        print(yaml.safe_dump(config, sort_keys=False), end="")
        sys.exit()
    options.ckpt_path = file_in(options.ckpt_path, ["last"])
    with seeding(options):
        trainer, module = prepare_fit(options, given)
        trainer.fit(module, ckpt_path=options.ckpt_path, **trust_in(options))
