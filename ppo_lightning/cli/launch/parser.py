"""The argument parser of every command, which fills a `MergedConfig` in the order typed.

Importing it does not import PyTorch. The Trainer's options are only collected here, and
jsonargparse later reads them by their types.
"""

import argparse
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from ppo_lightning.checkpoint.subclasses import own_parameters
from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import PRESET_SETTINGS, Settings
from ppo_lightning.settings.references import to_plain
from ppo_lightning.settings.rules import (
    BOOLEAN,
    TEXT,
    ParsingRule,
    either,
    fields_of,
    integer,
    list_of,
)
from ppo_lightning.settings.yaml_text import parse_value

_ENV_HELP = "A Gymnasium id, module:Id if importing module registers it, or module:factory."
# The endings of the settings that `--help` lists for commands that do not train.
_INFERENCE_SETTINGS = (
    *("seed", ".env", "kwargs", "max_episode_steps", "episode_cutoff"),
    *("n_episodes", "deterministic", "fixed"),
)
_ONE_TEXT = ParsingRule("text", lambda text: [TEXT.parse(text)])


def parser_error(message: str) -> PPOError:
    """Turn a parser's error message into a `PPOError`, without the long usage text.

    For a setting that was given outside `model`, the error says where it belongs.
    """
    unknown = re.search(r"(?i:unrecognized arguments: --|(?:option|key) ['\"])([\w.]+)", message)
    if unknown and (name := unknown[1]) in ("env", *dict(fields_of(Settings))):
        message = f"{name} belongs under `model:` in a config, and its flag is --model.{name}."
    return PPOError(message)


def argument_type(rule: ParsingRule) -> Callable[[str], Any]:
    """Return an argparse `type` function that reads its text as YAML and validates it by `rule`."""

    def read(text: str) -> Any:
        try:
            return rule.apply("it", parse_value(text, "it"))
        except PPOError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return read


class _CallbackAction(argparse.Action):
    """An argparse action that calls the function in its `const` with the flag and its value."""

    def __call__(self, parser: Any, options: Any, text: Any, flag: str | None = None) -> None:
        self.const(flag, text)


class Parser(argparse.ArgumentParser):
    """The argument parser of one command, which collects configs and settings in `given`.

    A config may also hold any of the command's own options.
    """

    def __init__(self, command: str, description: str, commands: Sequence[str]) -> None:
        self.given, self._options = MergedConfig(), argparse.Namespace()
        self._command, self._commands = command, commands
        self._own: dict[str, argparse.Action] = {}
        self.takes_trainer = self.takes_module = False
        # An abbreviation would let a misspelt flag pass, and break when a setting is added.
        super().__init__(
            f"ppo-lightning {command}",
            description=description,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
            allow_abbrev=False,
            conflict_handler="resolve",
        )
        # Before Python 3.14, -1e-1 would be taken for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        kwargs = {"const": self._add_config, "help": "A YAML config file. May be repeated."}
        self.add_argument(
            "-c", "--config", action=_CallbackAction, default=argparse.SUPPRESS, **kwargs
        )

    def add_argument(self, *flags: Any, **kwargs: Any) -> argparse.Action:
        """Add an option as argparse does, and remember it so that a config can set it too."""
        action = super().add_argument(*flags, **kwargs)
        if action.default is not argparse.SUPPRESS:
            self._own[action.dest] = action
        return action

    def add_config_flag(self, flag: str, explanation: str = argparse.SUPPRESS) -> None:
        """Add a flag whose value goes into the merged config: `--module`, `--model.*` and so on."""
        kwargs = {"const": self.given.add_flag, "metavar": "VALUE", "help": explanation}
        self.add_argument(flag, action=_CallbackAction, default=argparse.SUPPRESS, **kwargs)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        """Parse the command line `args`, and return the command's own options, such as `--output`.

        Config files and the module's and Trainer's settings are merged into `self.given`.
        """
        # A dotted name may go to any depth, so only those that were typed can be declared.
        sections = ("--model.", "--trainer.") if self.takes_trainer else "--model."
        for flag in (flags := [word.partition("=")[0] for word in args]):
            if f"{flag}.".startswith(sections):
                self.add_config_flag(flag)
        self.parse_args(args, self._options)
        if "--seed_everything" in flags and self._options.seed_everything is not False:
            self.given.drop_seed_of_configs()
        if self.given.trainer.args and not self.takes_trainer:
            self.error(f"{self._command} has no option 'trainer', which a config holds.")
        return self._options

    def _add_config(self, flag: str, source: str) -> None:
        """Merge one `--config`, and apply any of the command's own options that it holds."""
        for name, value in self.given.add_config(source, self._command, self._commands).items():
            action: Any = self._own.get(name)
            if action and value is not None:
                try:
                    action(self, self._options, (action.type or str)(str(value)))
                except (argparse.ArgumentTypeError, ValueError) as error:
                    raise PPOError(f"{name} in {source:.80}: {error}") from error
            # `tune` looks at a config's other sections itself.
            elif not action and self._command != "tune":
                self.error(f"{self._command} has no option {name!r}, which {source:.80} holds.")

    def error(self, message: str) -> NoReturn:
        """Raise a `PPOError`, where argparse would print the usage and exit."""
        missing = re.fullmatch(r"argument (\S+): expected one argument", message)
        raise PPOError(f"{missing[1]} needs a value.") if missing else parser_error(message)

    def format_help(self) -> str:
        """Return the help text, with a `--model.*` flag for each of the module's arguments.

        A command that does not train accepts every setting, but lists only those that matter to it.
        """
        if self.takes_module:
            self.usage = "%(prog)s [options]"
            settings = ["env", *dict(fields_of(Settings))]
            for name, default, explanation in _arguments_of(_subclass(self.given)):
                is_for_training = name in settings and not f".{name}".endswith(_INFERENCE_SETTINGS)
                if self._command == "fit" or not is_for_training:
                    explanation += f" (default: {json.dumps(default)})"
                    self.add_config_flag(f"--model.{name}", explanation.replace("%", "%%"))
        return super().format_help()


def add_module_arguments(parser: Parser) -> None:
    """Add the options shared by the commands that build or load a module, such as `--ckpt_path`."""
    # Only `fit` has a Trainer, but each of these commands can be given a run's config.yaml.
    parser.takes_module = parser.takes_trainer = True
    parser.add_argument(
        "--seed_everything",
        type=argument_type(either(BOOLEAN, integer())),
        default=False,
        help="A seed for Lightning's seed_everything, or true to draw one.",
    )
    parser.add_argument("--ckpt_path", help="A checkpoint, or a run's folder.")
    parser.add_argument(
        "--allow_import",
        action="extend",
        type=argument_type(either(_ONE_TEXT, list_of(TEXT))),
        default=[],
        metavar="MODULE",
        help="Let the checkpoint import from this module. May be repeated.",
    )
    parser.add_argument(
        "--weights_only",
        type=argument_type(BOOLEAN),
        default=True,
        help="With false, load Python objects in the checkpoint, which can run code.",
    )
    parser.add_config_flag("--module", "A subclass of PPOModule. Its own arguments go under model.")


def model_section(given: MergedConfig) -> dict[str, Any]:
    """Return a config's `model` section with every argument, as given or else at its default.

    Settings that the preset is to choose are left out.
    """
    cls = _subclass(given)
    section = to_plain(given.arguments(cls, {}))
    # A default would count as given, and leave a preset nothing to choose.
    for name, default, _ in _arguments_of(cls):
        if section.get("preset", "auto") and name in PRESET_SETTINGS:
            continue
        group, _, key = name.rpartition(".")
        (section.setdefault(group, {}) if group else section).setdefault(key, default)
    return section


def _arguments_of(cls: type | None) -> Iterator[tuple[str, Any, str]]:
    """Yield the dotted name, the default and the help text of each of the module's arguments."""
    yield "env", None, _ENV_HELP
    for name, parameter in (own_parameters(cls) if cls else {}).items():
        default = None if parameter.default is parameter.empty else parameter.default
        yield name, to_plain(default), "An argument of the subclass."
    for name, field in fields_of(Settings):
        explanation = f"{field.metadata['help']} Takes {field.metadata['rule'].expects}."
        yield name, {} if field.default is dataclasses.MISSING else field.default, explanation


def _subclass(given: MergedConfig) -> type | None:
    """Return the subclass of `PPOModule` that the user named, or None."""
    if given.module is None:
        return None
    # Imported here, so that --help need not wait for PyTorch.
    from ppo_lightning.cli.launch.modules import named_class

    return named_class(given.module)
