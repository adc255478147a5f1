"""A fit in a run's folder, from what configs and flags say."""

import functools
import warnings
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment

from ppo_lightning.errors import PPOError
from ppo_lightning.files.atomic import local_path
from ppo_lightning.files.checkpoint import subclasses
from ppo_lightning.files.checkpoint.checks import require_same_start
from ppo_lightning.files.checkpoint.content import stored_arguments
from ppo_lightning.files.checkpoint.migrations import SECTION
from ppo_lightning.launch.given import RUNS_FOLDER, Given
from ppo_lightning.launch.modules import checkpoint_of, class_of_run, named_class
from ppo_lightning.launch.parser import Parser, make_parser
from ppo_lightning.learning.engines.choice import is_small_mlp
from ppo_lightning.lightning import private
from ppo_lightning.lightning.alone import as_own_rank_zero
from ppo_lightning.lightning.metrics import ChosenInterval
from ppo_lightning.lightning.run_folder import FolderLogger, SaveConfig, folder_to_continue
from ppo_lightning.lightning.slurm import SlurmJob
from ppo_lightning.lightning.weights_and_biases import stored_run
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.references import importable_name, to_plain
from ppo_lightning.settings.yaml_text import parse_value

_TRAINER_DEFAULTS = {"devices": 1, "default_root_dir": "runs", "enable_model_summary": False}


def add_trainer_arguments(parser: Parser) -> None:
    parser.add_class_arguments(
        Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True
    )
    parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER_DEFAULTS.items()})


@functools.cache
def trainer_parser() -> Parser:
    """Reading the Trainer's signature takes longer than a short run."""
    add_trainer_arguments(parser := make_parser(None))
    return parser


def prepare_fit(
    options: Namespace, given: Given, folder: Path | None = None
) -> tuple[Trainer, PPOModule]:
    """Without a `folder`, the run goes on in its own, or gets a new one."""
    checkpoint = checkpoint_of(options) if options.ckpt_path else None
    module = _make_module(options, given, checkpoint)
    if checkpoint and "precision" not in given.trainer:
        options.trainer.precision = checkpoint[SECTION]["precision"]
    return _make_trainer(options, given, module, checkpoint, folder), module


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
    require_same_start(checkpoint, module.group_policies, module.live_run.spaces, module.settings)
    return module


def _make_trainer(
    options: Namespace,
    given: Given,
    module: PPOModule,
    checkpoint: dict[str, Any] | None,
    place: Path | None,
) -> Trainer:
    parser, section = trainer_parser(), Namespace(trainer=options.trainer)
    config = {"seed_everything": options.seed_everything, **parse_value(parser.dump(section))}
    if type(module) is not PPOModule:
        config["module"] = importable_name(type(module)) or to_plain(options.module)
    wanted, options.trainer.logger = options.trainer.logger, False
    if options.trainer.barebones:
        raise PPOError("trainer.barebones allows no metrics.csv. Leave it out, or use Python.")
    arguments = _instantiate(options.trainer)
    arguments.default_root_dir = root = str(place or _local_root(arguments.default_root_dir))
    job = SlurmJob()
    arguments.callbacks = [
        *_listed(arguments.callbacks),
        SaveConfig(config),
        job,
    ]
    trainer = _construct(arguments, module)

    # Only a Trainer knows whether this process is alone, and so which folder is its own.
    if place is None:
        job.look_up(trainer, module, options.ckpt_path)
        given_root = (
            options.trainer.default_root_dir if "default_root_dir" in given.trainer else None
        )
        requeued = job.folders.get("logs")
        place = Path(requeued) if requeued else folder_to_continue(options.ckpt_path, given_root)
    folder = FolderLogger(root, _name_of_env(module), place)
    with as_own_rank_zero(trainer):
        for logger in _listed(wanted):
            if isinstance(logger, Namespace) and logger.get("init_args.save_dir") == RUNS_FOLDER:
                logger.init_args.save_dir = folder.log_dir
        made = _instantiate(Namespace(logger=wanted)).logger
    loggers = [logger for logger in _listed(made) if isinstance(logger, Logger)]
    if checkpoint and wanted is None and stored_run(checkpoint):
        loggers.append(WandbLogger())
    if not private.is_fast_dev_run(trainer):
        trainer.loggers = [folder, *loggers]
    return trainer


def _local_root(root: Any) -> str:
    if not root:
        raise PPOError("trainer.default_root_dir is empty. Name a folder, or leave it out.")
    if (local := local_path(root)) is None:
        raise PPOError(
            f"trainer.default_root_dir must be a folder on this machine, not {root}. For "
            "checkpoints in remote storage, give a ModelCheckpoint that dirpath."
        )
    return local


def _name_of_env(module: PPOModule) -> str:
    name = str(module.hparams["env"])
    if module.live_run.roster and name.endswith((":env", "_env")):
        # All of PettingZoo's factories have the same few names.
        return name.rpartition(":")[0].rpartition(".")[2] or name
    return name


def _instantiate(options: Namespace) -> Namespace:
    try:
        return trainer_parser().instantiate(Namespace(trainer=options)).trainer
    except (ValueError, ImportError, RuntimeError) as error:
        raise PPOError(f"A logger, callback or plugin cannot be made: {error}") from error


def _construct(arguments: Namespace, module: PPOModule) -> Trainer:
    if arguments.log_every_n_steps is not None:
        arguments.log_every_n_steps = ChosenInterval(arguments.log_every_n_steps)
    plugins = _listed(arguments.plugins)
    is_alone = str(arguments.devices) == "1" and arguments.num_nodes == 1
    has_cluster = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if is_alone and arguments.strategy == "auto" and not has_cluster and SLURMEnvironment.detect():
        arguments.plugins = [*plugins, private.OneTaskOfSlurm()]
    with warnings.catch_warnings():
        if arguments.accelerator == "auto" and all(
            map(is_small_mlp, module.group_policies.values())
        ):
            arguments.accelerator = "cpu"
            warnings.filterwarnings("ignore", ".PU available but not used")
        try:
            return Trainer(**vars(arguments))
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            raise PPOError(f"The trainer's options cannot be used: {error}") from error


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * (value is not None)
