"""The command line's parser, with one short message for a bad argument."""

import argparse
import dataclasses
import re
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.subclasses import own_parameters
from ppo_lightning.launch.given import Given
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import to_plain
from ppo_lightning.settings.rules import fields_of

_ENV_HELP = "A Gymnasium id, module:Id if importing module registers it, or module:factory."
_FOR_PLAYING = (
    *("seed", ".env", "kwargs", "max_episode_steps", "episode_cutoff"),
    *("n_episodes", "deterministic"),
)


class Parser(ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation would let a misspelt flag pass, and break when a setting is added.
        super().__init__(*args, allow_abbrev=False, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the usage text, which lists every flag."""
        unknown = re.search(
            r"(?i:unrecognized arguments: --|(?:option|key) ['\"])([\w.]+)", message
        )
        known = ["env", *(name for name, _ in fields_of(Settings))]
        if unknown and (name := unknown[1]) in known:
            message = f"{name} belongs under `model:` in a config, and its flag is --model.{name}."
        raise PPOError(re.sub(r"\b\w+\.ckpt_path", "--ckpt_path", message))


def make_parser(description: str | None, **options: Any) -> Parser:
    parser = Parser(description=description, **options)
    parser.add_argument("-c", "--config", action="config", help="A YAML file. May be repeated.")
    return parser


def _subclass(given: Given) -> type | None:
    if given.module is None:
        return None
    # Imported here, so that --help need not wait for PyTorch.
    from ppo_lightning.launch.modules import named_class

    return named_class(given.module)


def add_module_arguments(parser: Parser, given: Given, trains: bool) -> None:
    """A command that does not train takes every setting, and lists those that matter to it."""
    parser.add_argument(
        "--seed_everything",
        type=bool | int,
        default=False,
        help="A seed for Lightning's seed_everything, or true to draw one.",
    )
    parser.add_argument("--ckpt_path", type=str, required=not trains, help="A checkpoint.")
    parser.add_argument(
        "--allow_import",
        action="append",
        default=[],
        metavar="MODULE",
        help="Let the checkpoint import from this module. May be repeated.",
    )
    parser.add_argument(
        "--weights_only",
        type=bool,
        default=argparse.SUPPRESS,
        help="With false, load Python objects in the checkpoint, which can run code.",
    )
    parser.add_argument(
        "--module",
        default=given.module,
        metavar="package.Class",
        help="A subclass of PPOModule. Its own arguments go under model.",
    )
    if not trains:
        # Unused, but every command can be given a run's config.yaml.
        parser.add_argument("--trainer", type=dict, help=argparse.SUPPRESS)

    # `Given` has read these already. They are here for --help and --print_config.
    cls = _subclass(given)
    own = own_parameters(cls) if cls else {}
    group = parser.add_argument_group(
        "PPO settings" if trains else "Changes to the stored settings"
    )
    shown = given.arguments(cls, {}) if "--print_config" in str(given.rest) else {}

    def add(name: str, default: Any, explanation: str) -> None:
        head, _, tail = name.partition(".")
        values = shown.get(head, {}) if tail else shown
        if shown.get("preset") and (tail or head) not in values:
            # Printed, a default would count as given, and leave the preset nothing to choose.
            return
        is_listed = trains or f".{name}".endswith(_FOR_PLAYING) or name in own
        group.add_argument(
            f"--model.{name}",
            default=to_plain(
                values.get(tail or head, list(default) if type(default) is tuple else default)
            ),
            metavar="VALUE",
            help=explanation if is_listed else argparse.SUPPRESS,
        )

    add("env", None, _ENV_HELP)
    for name, parameter in own.items():
        default = None if parameter.default is parameter.empty else parameter.default
        add(name, default, f"An argument of {given.module}.")
    for name, field in fields_of(Settings):
        explanation = f"{field.metadata['help']} Takes {field.metadata['rule'].expects}."
        add(name, {} if field.default is dataclasses.MISSING else field.default, explanation)
