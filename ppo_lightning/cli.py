"""The `ppo-lightning` command."""

import argparse
import gc
import importlib.metadata
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities.rank_zero import rank_zero_module

from ppo_lightning.cli_arguments import (
    Parser,
    add_model_arguments,
    add_plot_arguments,
    model_arguments,
)
from ppo_lightning.engines.choice import is_small_mlp
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.plots import figures
from ppo_lightning.plots.runs import find_runs
from ppo_lightning.references import ImportRefusedError
from ppo_lightning.training.checkpoint_content import require_unchanged, stored_arguments
from ppo_lightning.training.checkpoint_file import SECTION, read_checkpoint
from ppo_lightning.training.run_folder import FolderLogger, SaveConfig, folder_to_continue
from ppo_lightning.training.video import record
from ppo_lightning.training.weights_and_biases import stored_run
from ppo_lightning.validation import integer

_COMMANDS = {
    "fit": "Train a policy, or with --ckpt_path resume a run.",
    "test": "Score a checkpoint's policy, with a confidence interval.",
    "record": "Write a video or a GIF of a checkpoint's policy.",
    "export": "Write a checkpoint's policy as ONNX or as a torch.export program.",
    "plot": "Draw learning curves, with seeds grouped by their settings, or a run's diagnostics.",
}
_TRAINER_DEFAULTS = {"devices": 1, "default_root_dir": "runs", "enable_model_summary": False}


class Command(LightningCLI):
    """`self.given` holds only what the user wrote, which beats what a checkpoint stores."""

    def __init__(self, args: list[str]) -> None:
        self._args = args
        super().__init__(
            PPOModule,
            save_config_callback=None,
            seed_everything_default=False,
            parser_class=Parser,
            parser_kwargs={
                "prog": "ppo-lightning",
                "description": "PPO for any Gymnasium environment.",
                "version": importlib.metadata.version("ppo-lightning"),
            },
            load_from_checkpoint_support=False,
        )

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        subcommands = parser.add_subcommands()
        self._subcommand_parsers = {}
        for name, description in _COMMANDS.items():
            self._subcommand_parsers[name] = subparser = self.init_parser(description=description)
            if name == "plot":
                add_plot_arguments(subparser)
            else:
                self._add_command_arguments(name, subparser)
            subcommands.add_subcommand(name, subparser, help=description)

    def _add_command_arguments(self, name: str, parser: LightningArgumentParser) -> None:
        self.add_default_arguments_to_parser(parser)
        parser.add_argument("--ckpt_path", type=str, required=name != "fit", help="A checkpoint.")
        parser.add_argument(
            "--allow_import",
            action="append",
            default=[],
            metavar="MODULE",
            help="Let the checkpoint import from this module. May be repeated.",
        )
        if name == "record":
            parser.add_argument("--output", type=str, default="policy.mp4", help="An .mp4 or .gif.")
            parser.add_argument("--n_episodes", type=int, default=1, help="Episodes to record.")
        if name == "export":
            parser.add_argument(
                "--output", type=str, default="policy.onnx", help="An .onnx or .pt2."
            )
        add_model_arguments(parser, trains=name == "fit")
        if name != "fit":
            # Unused, but every command can be given a run's config.yaml.
            parser.add_argument("--trainer", type=dict, help=argparse.SUPPRESS)
            return
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._args)
        self.options = self.config[self.config.subcommand]
        self.given = parser.parse_args(self._args, defaults=False).get(
            self.config.subcommand, Namespace()
        )

    def _set_seed(self) -> None:
        if "seed_everything" in self.options:
            super()._set_seed()

    def _parse_ckpt_path(self) -> None:
        """Lightning's would let the stored settings win, and import what they name."""

    def instantiate_classes(self) -> None:
        if self.subcommand == "plot":
            return
        options, given = self.options, model_arguments(self.given)
        if self.subcommand != "fit":
            self.model = PPOModule.load_from_checkpoint(
                options.ckpt_path, allow_import=options.allow_import, **given
            )
            return
        checkpoint = read_checkpoint(options.ckpt_path) if options.ckpt_path else None
        if checkpoint:
            given = stored_arguments(checkpoint, given, options.allow_import)
            if "precision" not in self.given.get("trainer", {}):
                options.trainer.precision = checkpoint[SECTION]["precision"]
        if given.get("env") is None:
            raise PPOError("Name an environment: --model.env CartPole-v1, or --config FILE.")
        self.model = PPOModule(**given)
        if checkpoint:
            require_unchanged(checkpoint, self.model)
        self.trainer = self._make_trainer(checkpoint)

    def _make_trainer(self, checkpoint: dict[str, Any] | None) -> Any:
        options, parser = self.options, self._parser("fit")
        config = yaml.safe_load(parser.dump(options))
        config = {key: config[key] for key in ("seed_everything", "trainer")}
        del options["model"]
        try:
            self.config_init = parser.instantiate(options)
        except ValueError as error:
            raise PPOError(f"A logger, callback or plugin cannot be made: {error}") from error
        arguments = self.config_init.trainer
        if arguments.accelerator == "auto" and is_small_mlp(self.model.policy):
            arguments.accelerator = "cpu"
            warnings.filterwarnings("ignore", ".PU available but not used")

        loggers = arguments.logger if isinstance(arguments.logger, list) else [arguments.logger]
        loggers = [logger for logger in loggers if isinstance(logger, Logger)]
        if checkpoint and arguments.logger is None and (run := stored_run(checkpoint)):
            loggers.append(WandbLogger(**run))
        folder = FolderLogger(
            arguments.default_root_dir,
            self.model.hparams["env"],
            folder_to_continue(options.ckpt_path, self.given.get("trainer.default_root_dir")),
            checkpoint[SECTION]["run"]["env_steps"] if checkpoint else 0,
        )
        trainer = self.instantiate_trainer(logger=[folder, *loggers])
        trainer.callbacks.append(SaveConfig(config))  # type: ignore[attr-defined]
        return trainer

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            getattr(self, subcommand)()
        except OSError as error:
            if "output" not in self.options or error.filename is None:
                raise
            raise PPOError(f"Cannot write {self.options.output}: {error}.") from error

    def fit(self) -> None:
        self.trainer.fit(self.model, ckpt_path=self.options.ckpt_path)

    def test(self) -> None:
        result = self.model.evaluate(seed=self.model.settings.seed)
        count, (low, high) = len(result.returns), result.confidence_interval
        sample = f"{count} episodes (95% confidence interval {low:.2f} to {high:.2f})"
        print(
            f"Mean return {result.mean_return:.2f} over {sample if count > 1 else 'one episode'}"
            + ("" if result.success_rate is None else f", success rate {result.success_rate:.0%}")
        )

    def record(self) -> None:
        module, path = self.model, Path(self.options.output)
        n_episodes = integer(1).apply("n_episodes", self.options.n_episodes)
        result = record(
            module.policy, module._evaluation_source(), path, n_episodes, module.settings.seed
        )
        print(f"Wrote {path}: {sum(result.lengths):,} steps, mean return {result.mean_return:.2f}")

    def export(self) -> None:
        self.model.export(self.options.output)
        print(f"Wrote {self.options.output}")

    def plot(self) -> None:
        options = self.options
        runs, over_time = find_runs(options.runs), options.x == "time"
        if options.diagnostics:
            figure = figures.diagnostics(runs, over_time)
        else:
            figure = figures.learning_curves(runs, options.metric, over_time)
        figures.save(figure, Path(options.output))
        print(f"Wrote {options.output}")


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    # As under `python -m`, a user's environments and networks may sit in the working folder.
    sys.path.append(str(Path.cwd()))
    # Each full collection would walk all of PyTorch's objects, for seconds in all while compiling.
    gc.freeze()
    rank_zero_module.log.addFilter(lambda record: "litlogger" not in record.getMessage())
    try:
        Command(args or ["--help"])
    except ImportRefusedError as error:
        command = shlex.join(["ppo-lightning", *args, "--allow_import", error.module])
        _fail(
            f"The checkpoint names {error.name!r}, and importing it would run its code. "
            f"If you trust it, run:\n  {command}"
        )
    except UnicodeDecodeError as error:
        _fail(f"A config file is not UTF-8 text; save it as UTF-8 ({error}).")
    except (PPOError, MisconfigurationException) as error:
        _fail(str(error))


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
