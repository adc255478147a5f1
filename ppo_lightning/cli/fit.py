"""Train a policy, or with --ckpt_path resume a run."""

import warnings
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from ppo_lightning.checkpoint import subclasses
from ppo_lightning.checkpoint.checks import require_same_start
from ppo_lightning.checkpoint.content import stored_arguments
from ppo_lightning.checkpoint.file import read_checkpoint
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.cli.given import RUNS_FOLDER, Given
from ppo_lightning.cli.modules import class_of_run, named_class
from ppo_lightning.cli.parser import Parser, add_module_arguments
from ppo_lightning.errors import PPOError
from ppo_lightning.learning.engines.choice import is_small_mlp
from ppo_lightning.lightning.metrics import LIGHTNINGS_LOG_INTERVAL
from ppo_lightning.lightning.run_folder import FolderLogger, SaveConfig, folder_to_continue
from ppo_lightning.lightning.weights_and_biases import stored_run
from ppo_lightning.module import PPOModule
from ppo_lightning.references import importable_name
from ppo_lightning.yaml_text import parse_value

_TRAINER_DEFAULTS = {"devices": 1, "default_root_dir": "runs", "enable_model_summary": False}


def add_arguments(parser: Parser, given: Given) -> None:
    add_module_arguments(parser, given, trains=True)
    _add_trainer_arguments(parser)


def _add_trainer_arguments(parser: Parser) -> None:
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER_DEFAULTS.items()})


def run(options: Namespace, given: Given) -> None:
    checkpoint = read_checkpoint(options.ckpt_path) if options.ckpt_path else None
    module = _make_module(options, given, checkpoint)
    if checkpoint and "precision" not in given.trainer:
        options.trainer.precision = checkpoint[SECTION]["precision"]
    _make_trainer(options, given, module, checkpoint).fit(module, ckpt_path=options.ckpt_path)


def _make_module(options: Namespace, given: Given, checkpoint: dict[str, Any] | None) -> PPOModule:
    if checkpoint is None:
        cls = named_class(options.module)
        arguments = given.arguments(cls, {})
        if arguments.get("env") is None and cls is PPOModule:
            raise PPOError("Name an environment: --model.env CartPole-v1, or --config FILE.")
        return subclasses.construct(cls, arguments, arguments)
    cls = class_of_run(checkpoint, options)
    changes = given.arguments(cls, checkpoint["hyper_parameters"])
    arguments = stored_arguments(checkpoint, changes, options.allow_import)
    module = subclasses.construct(cls, subclasses.taken_by(cls, arguments, changes), changes)
    require_same_start(checkpoint, module.policy, module.settings)
    return module


def _make_trainer(
    options: Namespace, given: Given, module: PPOModule, checkpoint: dict[str, Any] | None
) -> Trainer:
    parser, section = Parser(), Namespace(trainer=options.trainer)
    _add_trainer_arguments(parser)
    config = {"seed_everything": options.seed_everything, **parse_value(parser.dump(section))}
    if type(module) is not PPOModule:
        config["module"] = options.module or importable_name(type(module))
    root = options.trainer.default_root_dir
    if not root:
        raise PPOError("trainer.default_root_dir is empty. Name a folder, or leave it out.")
    given_root = root if "default_root_dir" in given.trainer else None
    folder = FolderLogger(
        root, str(module.hparams["env"]), folder_to_continue(options.ckpt_path, given_root)
    )
    for logger in _listed(options.trainer.logger):
        if isinstance(logger, Namespace) and logger.get("init_args.save_dir") == RUNS_FOLDER:
            logger.init_args.save_dir = folder.log_dir
    try:
        arguments = parser.instantiate(section).trainer
    except (ValueError, ImportError) as error:
        raise PPOError(f"A logger, callback or plugin cannot be made: {error}") from error

    loggers = [logger for logger in _listed(arguments.logger) if isinstance(logger, Logger)]
    if checkpoint and arguments.logger is None and stored_run(checkpoint):
        loggers.append(WandbLogger())
    arguments.logger = [folder, *loggers]
    arguments.callbacks = [
        *_listed(arguments.callbacks),
        SaveConfig(config, lambda: module.env_steps),
    ]
    if arguments.log_every_n_steps == LIGHTNINGS_LOG_INTERVAL:
        rank_zero_warn(
            f"log_every_n_steps {LIGHTNINGS_LOG_INTERVAL} is the default, which logs every rollout."
        )
    with warnings.catch_warnings():
        if arguments.accelerator == "auto" and is_small_mlp(module.policy):
            arguments.accelerator = "cpu"
            warnings.filterwarnings("ignore", ".PU available but not used")
        try:
            return Trainer(**vars(arguments))
        except (ValueError, TypeError, ImportError) as error:
            raise PPOError(f"The trainer's options cannot be used: {error}") from error


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * (value is not None)
