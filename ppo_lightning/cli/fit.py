"""The `ppo-lightning fit` command, which trains a policy or resumes a run."""

import sys
from argparse import Namespace
from typing import Any

import yaml

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments, model_section
from ppo_lightning.settings.references import to_plain


def add_arguments(parser: Parser) -> None:
    """Add the options of `fit` to its parser."""
    add_module_arguments(parser)
    parser.add_config_flag("--trainer.NAME", "Any argument of Lightning's Trainer.")
    parser.add_argument(
        "--print_config", action="store_true", help="Print every option as YAML, and exit."
    )


def run(options: Namespace, given: MergedConfig) -> None:
    """Start or resume training. With `--print_config`, print the full config and exit instead."""
    from ppo_lightning.callbacks.checkpoint_io import allow_objects
    from ppo_lightning.checkpoint.file import file_in
    from ppo_lightning.cli.launch.fitting import prepare_fit, trainer_section
    from ppo_lightning.cli.launch.modules import seeding

    if options.print_config:
        config = {
            key: vars(options)[key] for key in ("seed_everything", "ckpt_path", "allow_import")
        }
        config |= {"module": given.module, "model": model_section(given), **trainer_section(given)}
        if options.ckpt_path:
            config |= _as_resumed(options, given, config["trainer"])
        print(yaml.safe_dump(config, sort_keys=False), end="")
        sys.exit()
    options.ckpt_path = file_in(options.ckpt_path, ["last"])
    with seeding(options):
        trainer, module = prepare_fit(options, given)
        if not options.weights_only:
            allow_objects(trainer)
        trainer.fit(module, ckpt_path=options.ckpt_path)


def _as_resumed(options: Namespace, given: MergedConfig, trainer: dict[str, Any]) -> dict[str, Any]:
    """Return the `model` and `trainer` config sections that resuming `--ckpt_path` would use.

    The checkpoint's values replace the defaults. `--print_config` prints the result.
    """
    from ppo_lightning.checkpoint.file import file_in
    from ppo_lightning.checkpoint.migrations import SECTION
    from ppo_lightning.cli.launch.fitting import make_module
    from ppo_lightning.cli.launch.modules import checkpoint_of

    options.ckpt_path = file_in(options.ckpt_path, ["last"])
    checkpoint = checkpoint_of(options)
    if "precision" not in given.trainer.section:
        trainer = trainer | {"precision": checkpoint[SECTION]["precision"]}
    module = make_module(options, given, checkpoint)
    return {"model": to_plain(dict(module.hparams)), "trainer": trainer}
