"""The command line's one parser. It fills a `MergedConfig`, in the order in which things were typed.

It knows nothing of PyTorch. The Trainer's options are passed on, to be read by their types.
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
from ppo_lightning.settings.options import CHOOSABLE, Settings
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
_FOR_PLAYING = (
    *("seed", ".env", "kwargs", "max_episode_steps", "episode_cutoff"),
    *("n_episodes", "deterministic", "fixed"),
)
_ONE_TEXT = ParsingRule("text", lambda text: [TEXT.parse(text)])


def refusal(message: str) -> PPOError:
    """For a parser's message, without the usage text, which lists every flag."""
    unknown = re.search(r"(?i:unrecognized arguments: --|(?:option|key) ['\"])([\w.]+)", message)
    if unknown and (name := unknown[1]) in ("env", *dict(fields_of(Settings))):
        message = f"{name} belongs under `model:` in a config, and its flag is --model.{name}."
    return PPOError(message)


def by_rule(rule: ParsingRule) -> Callable[[str], Any]:
    """An argument's `type`, for which its text is read as YAML."""

    def read(text: str) -> Any:
        try:
            return rule.apply("it", parse_value(text, "it"))
        except PPOError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return read


class _PassOn(argparse.Action):
    """Calls its `const` with the flag and its value."""

    def __call__(self, parser: Any, options: Any, text: Any, flag: str | None = None) -> None:
        self.const(flag, text)


class Parser(argparse.ArgumentParser):
    """That of one command. A config may also hold any of the command's own options."""

    def __init__(self, command: str, description: str, env_actions: Sequence[str]) -> None:
        self.given, self._options = MergedConfig(), argparse.Namespace()
        self._command, self._commands = command, env_actions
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
        how = {"const": self._add_config, "help": "A YAML file. May be repeated."}
        self.add_argument("-c", "--config", action=_PassOn, default=argparse.SUPPRESS, **how)

    def add_argument(self, *flags: Any, **how: Any) -> argparse.Action:
        action = super().add_argument(*flags, **how)
        if action.default is not argparse.SUPPRESS:
            self._own[action.dest] = action
        return action

    def add_given(self, flag: str, explanation: str = argparse.SUPPRESS) -> None:
        """`--module`, or a flag under `--model` or `--trainer`."""
        how = {"const": self.given.add_flag, "metavar": "VALUE", "help": explanation}
        self.add_argument(flag, action=_PassOn, default=argparse.SUPPRESS, **how)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        # A dotted name may go to any depth, so only those that were typed can be declared.
        sections = ("--model.", "--trainer.") if self.takes_trainer else "--model."
        for flag in (flags := [word.partition("=")[0] for word in args]):
            if f"{flag}.".startswith(sections):
                self.add_given(flag)
        self.parse_args(args, self._options)
        if "--seed_everything" in flags and self._options.seed_everything is not False:
            self.given.drop_seed_of_configs()
        if self.given.trainer.args and not self.takes_trainer:
            self.error(f"{self._command} has no option 'trainer', which a config holds.")
        return self._options

    def _add_config(self, flag: str, source: str) -> None:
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
        missing = re.fullmatch(r"argument (\S+): expected one argument", message)
        raise PPOError(f"{missing[1]} needs a value.") if missing else refusal(message)

    def format_help(self) -> str:
        """A command that does not train takes every setting, and lists those that matter to it."""
        if self.takes_module:
            self.usage = "%(prog)s [options]"
            settings = ["env", *dict(fields_of(Settings))]
            for name, default, explanation in _arguments_of(_subclass(self.given)):
                is_for_training = name in settings and not f".{name}".endswith(_FOR_PLAYING)
                if self._command == "fit" or not is_for_training:
                    explanation += f" (default: {json.dumps(default)})"
                    self.add_given(f"--model.{name}", explanation.replace("%", "%%"))
        return super().format_help()


def add_module_arguments(parser: Parser) -> None:
    # Only `fit` has a Trainer, but each of these commands can be given a run's config.yaml.
    parser.takes_module = parser.takes_trainer = True
    parser.add_argument(
        "--seed_everything",
        type=by_rule(either(BOOLEAN, integer())),
        default=False,
        help="A seed for Lightning's seed_everything, or true to draw one.",
    )
    parser.add_argument("--ckpt_path", help="A checkpoint, or a run's folder.")
    parser.add_argument(
        "--allow_import",
        action="extend",
        type=by_rule(either(_ONE_TEXT, list_of(TEXT))),
        default=[],
        metavar="MODULE",
        help="Let the checkpoint import from this module. May be repeated.",
    )
    parser.add_argument(
        "--weights_only",
        type=by_rule(BOOLEAN),
        default=True,
        help="With false, load Python objects in the checkpoint, which can run code.",
    )
    parser.add_given("--module", "A subclass of PPOModule. Its own arguments go under model.")


def model_section(given: MergedConfig) -> dict[str, Any]:
    """Every argument of the module, as it was given or else at its default."""
    cls = _subclass(given)
    section = to_plain(given.arguments(cls, {}))
    # A default would count as given, and leave a preset nothing to choose.
    for name, default, _ in _arguments_of(cls):
        if section.get("preset", "auto") and name in CHOOSABLE:
            continue
        group, _, key = name.rpartition(".")
        (section.setdefault(group, {}) if group else section).setdefault(key, default)
    return section


def _arguments_of(cls: type | None) -> Iterator[tuple[str, Any, str]]:
    """The dotted name, the default and the explanation of each."""
    yield "env", None, _ENV_HELP
    for name, parameter in (own_parameters(cls) if cls else {}).items():
        default = None if parameter.default is parameter.empty else parameter.default
        yield name, to_plain(default), "An argument of the subclass."
    for name, field in fields_of(Settings):
        explanation = f"{field.metadata['help']} Takes {field.metadata['rule'].expects}."
        yield name, {} if field.default is dataclasses.MISSING else field.default, explanation


def _subclass(given: MergedConfig) -> type | None:
    if given.module is None:
        return None
    # Imported here, so that --help need not wait for PyTorch.
    from ppo_lightning.cli.launch.modules import named_class

    return named_class(given.module)
