"""Builds the Trainer and the module for `fit` from configs and flags, with a folder for the run."""

import argparse
import functools
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment
from lightning.pytorch.utilities import LightningEnum

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.checkpoints import freeze_as_stored
from ppo_lightning.callbacks.jobs import ClusterJob
from ppo_lightning.callbacks.metrics import ExplicitLogInterval
from ppo_lightning.callbacks.placement import prefers_the_cpu
from ppo_lightning.callbacks.run_folder import FolderLogger, SaveConfig, folder_to_continue
from ppo_lightning.callbacks.single_process import as_own_rank_zero
from ppo_lightning.callbacks.weights_and_biases import stored_run
from ppo_lightning.checkpoint import subclasses
from ppo_lightning.checkpoint.atomic import local_path
from ppo_lightning.checkpoint.checks import require_same_start
from ppo_lightning.checkpoint.content import stored_arguments
from ppo_lightning.checkpoint.migrations import SECTION
from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.modules import checkpoint_of, class_of_run, named_class
from ppo_lightning.cli.launch.parser import parser_error
from ppo_lightning.cli.launch.trainer_options import RUNS_FOLDER
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.references import importable_name, to_plain
from ppo_lightning.settings.yaml_text import parse_value

_TRAINER_DEFAULTS = {"devices": 1, "default_root_dir": "runs", "enable_model_summary": False}


class _TrainerParser(ArgumentParser):
    """A jsonargparse parser for the Trainer's options that raises `PPOError` instead of exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise parser_error(message)


@functools.cache
def _trainer_parser() -> ArgumentParser:
    """Return the parser for the Trainer's options.

    It is cached, because reading the Trainer's signature takes longer than a short run.
    """
    parser = _TrainerParser(allow_abbrev=False)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(
        Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True
    )
    parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER_DEFAULTS.items()})
    return parser


def trainer_section(given: MergedConfig) -> dict[str, Any]:
    """Return a config's `trainer` section with every option, including those at their defaults."""
    return _plain(_trainer_parser().parse_args(given.trainer.args).trainer)


def _plain(options: Namespace) -> dict[str, Any]:
    """Return parsed Trainer options as plain values, under the key `trainer`."""
    return parse_value(_trainer_parser().dump(Namespace(trainer=_without_enums(options))))


def _without_enums(value: Any) -> Any:
    """Replace each Lightning enum, such as `Timer`'s default, by its text, which YAML can hold."""
    if isinstance(value, Namespace):
        return Namespace(**{name: _without_enums(item) for name, item in vars(value).items()})
    if isinstance(value, list):
        return [_without_enums(item) for item in value]
    return value.value if isinstance(value, LightningEnum) else value


def prepare_fit(
    options: argparse.Namespace, given: MergedConfig, folder: Path | None = None
) -> tuple[Trainer, PPOModule]:
    """Return the Trainer and the module for a new or resumed run, ready for `trainer.fit`.

    The run writes to `folder`. Without one, it continues in its own folder, or gets a new one.
    """
    trainer_options = _trainer_parser().parse_args(given.trainer.args).trainer
    checkpoint = checkpoint_of(options) if options.ckpt_path else None
    module = make_module(options, given, checkpoint)
    if checkpoint and "precision" not in given.trainer.section:
        trainer_options.precision = checkpoint[SECTION]["precision"]
    return _make_trainer(options, given, trainer_options, module, checkpoint, folder), module


def make_module(
    options: argparse.Namespace, given: MergedConfig, checkpoint: dict[str, Any] | None
) -> PPOModule:
    """Build the module from the config, on top of the checkpoint's settings if there is one.

    Changes that do not fit the checkpoint are refused. Its weights are not loaded here.
    """
    if checkpoint is None:
        cls = named_class(given.module)
        arguments = given.arguments(cls, {})
        if arguments.get("env") is None and cls is PPOModule:
            raise PPOError("Name an environment: --model.env CartPole-v1, or --config FILE.")
        return subclasses.construct(cls, arguments, arguments)
    cls = class_of_run(checkpoint, options, given)
    changes = given.arguments(cls, checkpoint["hyper_parameters"])
    _refuse_start_only_changes(checkpoint, changes)
    arguments = stored_arguments(checkpoint, changes, options.allow_import)
    module = subclasses.construct(
        cls, subclasses.accepted_arguments(cls, arguments, changes), changes
    )
    require_same_start(checkpoint, module.group_policies, module.live_run.spaces, module.settings)
    freeze_as_stored(checkpoint, module)
    return module


def _refuse_start_only_changes(checkpoint: dict[str, Any], changes: dict[str, Any]) -> None:
    """Raise if a resume changes `preset`, `init_from` or `demonstrations`.

    Only a new run reads these settings. A resume may repeat the values that the run began with.
    """
    stored, run = checkpoint["hyper_parameters"], checkpoint[SECTION]["run"]
    if changes.get("preset", stored["preset"]) != stored["preset"]:
        raise PPOError(
            "preset cannot change: the checkpoint holds a value for every setting. Give those that "
            "you want changed, or start a new run from its weights with init_from."
        )
    # A run forgets the name of its `init_from` at its first resume.
    if (start := changes.get("init_from")) and not (
        run["arrived_trained"] and (stored["init_from"] or start) == start
    ):
        raise PPOError(
            "init_from starts a new run, and --ckpt_path resumes one that did not start from "
            f"{start}. Leave one of them out."
        )
    if changes.get("demonstrations") and not stored["demonstrations"] and run["rollouts"]:
        raise PPOError(
            "demonstrations are cloned at the start of a run, and this one began without them. "
            "Start a new run, with init_from in place of --ckpt_path."
        )


def _make_trainer(
    options: argparse.Namespace,
    given: MergedConfig,
    trainer_options: Namespace,
    module: PPOModule,
    checkpoint: dict[str, Any] | None,
    run_folder: Path | None,
) -> Trainer:
    """Build the Trainer, with the callbacks and the logger that write the run's folder.

    `run_folder` is that folder, or None to continue in an earlier one or make a new one.
    """
    config = {"seed_everything": options.seed_everything, **_plain(trainer_options)}
    if type(module) is not PPOModule:
        config["module"] = importable_name(type(module)) or to_plain(given.module)
    wanted, trainer_options.logger = trainer_options.logger, False
    if trainer_options.barebones:
        raise PPOError("trainer.barebones allows no metrics.csv. Leave it out, or use Python.")
    arguments = _instantiate(trainer_options)
    arguments.default_root_dir = root = str(run_folder or _local_root(arguments.default_root_dir))
    job = ClusterJob()
    arguments.callbacks = [
        *_listed(arguments.callbacks),
        SaveConfig(config),
        job,
    ]
    trainer = _construct(arguments, module)

    # Only a Trainer knows whether this is the run's only process, and so which folder is its own.
    if run_folder is None:
        job.look_up(trainer, module, options.ckpt_path)
        given_root = (
            trainer_options.default_root_dir
            if "default_root_dir" in given.trainer.section
            else None
        )
        requeued = job.folders.get("logs")
        run_folder = (
            Path(requeued) if requeued else folder_to_continue(options.ckpt_path, given_root)
        )
    folder = FolderLogger(root, _name_of_env(module), run_folder)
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
    """Return `default_root_dir` as a local path. An empty or remote one is refused."""
    if not root:
        raise PPOError("trainer.default_root_dir is empty. Name a folder, or leave it out.")
    if (local := local_path(root)) is None:
        raise PPOError(
            f"trainer.default_root_dir must be a folder on this machine, not {root}. For "
            "checkpoints in remote storage, give a ModelCheckpoint that dirpath."
        )
    return local


def _name_of_env(module: PPOModule) -> str:
    """Return the environment's name, for naming the run's folder."""
    name = str(module.hparams["env"])
    if module.live_run.multi_agent and name.endswith((":env", "_env")):
        # All of PettingZoo's factories have the same few names.
        return name.rpartition(":")[0].rpartition(".")[2] or name
    return name


def _instantiate(options: Namespace) -> Namespace:
    """Return the Trainer's options with their loggers, callbacks and plugins instantiated."""
    try:
        return _trainer_parser().instantiate(Namespace(trainer=options)).trainer
    except (ValueError, ImportError, RuntimeError) as error:
        raise PPOError(f"A logger, callback or plugin cannot be made: {error}") from error


def _construct(arguments: Namespace, module: PPOModule) -> Trainer:
    """Call `Trainer` with the arguments, adjusted for SLURM and for small networks.

    A single-process run under SLURM gets a single-task cluster environment. With
    `accelerator="auto"`, the policy goes beside a simulator on a GPU, and otherwise a small MLP
    stays on the CPU.
    """
    if arguments.log_every_n_steps is not None:
        arguments.log_every_n_steps = ExplicitLogInterval(arguments.log_every_n_steps)
    plugins = _listed(arguments.plugins)
    is_single_process = str(arguments.devices) == "1" and arguments.num_nodes == 1
    has_cluster = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if (
        is_single_process
        and arguments.strategy == "auto"
        and not has_cluster
        and SLURMEnvironment.detect()
    ):
        arguments.plugins = [*plugins, private.SingleTaskSlurmEnvironment()]
    run = module.live_run
    run.is_device_chosen = arguments.accelerator != "auto"
    if torch.cuda.is_available() and not (run.is_device_chosen or run.source.device):
        # A simulator that was made from a checkpoint's settings has not been seen yet.
        run.source.probe()
    beside = run.source.simulator_device
    if not run.is_device_chosen and beside and beside.type == "cuda" and is_single_process:
        arguments.accelerator, arguments.devices = "cuda", [beside.index or 0]
    with warnings.catch_warnings():
        if arguments.accelerator == "auto" and prefers_the_cpu(module, run):
            arguments.accelerator = "cpu"
            warnings.filterwarnings("ignore", ".PU available but not used")
        try:
            return Trainer(**vars(arguments))
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            raise PPOError(f"The trainer's options cannot be used: {error}") from error


def _listed(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    return value if isinstance(value, list) else [value] * (value is not None)
