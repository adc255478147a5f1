"""The command line's parser: a flag for every setting, and one short message for a bad one."""

import argparse
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from ppo_lightning.config import Settings
from ppo_lightning.errors import PPOError
from ppo_lightning.validation import Options, unknown_setting

_ENV_HELP = "A Gymnasium id, module:Id if importing module registers it, or module:factory."
_FOR_PLAYING = ("seed", "kwargs", "max_episode_steps", "episode_cutoff", "n_episodes", ".env")


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation would let a misspelt flag pass, and break when a setting is added.
        super().__init__(*args, allow_abbrev=False, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the usage text, which lists every flag."""
        unknown = re.search(
            r"(?i:unrecognized arguments: --|(?:option|key) ['\"])([\w.]+)", message
        )
        known = [name for name, _ in _fields(Settings, "model.")] + ["model.env"]
        name = re.sub(r"^\w+\.(?=model\.)", "", unknown[1]) if unknown else ""
        if name.startswith("model.") and name not in known:
            raise unknown_setting(name, known)
        if f"model.{name}" in known:
            message = f"{name} belongs under `model:` in a config, and its flag is --model.{name}."
        if message.strip() == "Unexpected config:":
            message = "The config file is empty."
        raise PPOError(re.sub(r"\b\w+\.ckpt_path", "--ckpt_path", message))


def _fields(options: type[Options], prefix: str) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(options):
        if "group" in field.metadata:
            yield from _fields(field.metadata["group"], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


class _AsTyped:
    """A flag's text means what it would in YAML. `Settings` does the checking."""

    def __call__(self, value: Any) -> Any:
        try:
            return yaml.safe_load(value) if isinstance(value, str) else value
        except yaml.YAMLError:
            return value

    def __repr__(self) -> str:
        return "YAML"


def add_model_arguments(parser: LightningArgumentParser, trains: bool) -> None:
    """A command that does not train takes every setting, and lists those that matter to it."""
    group = parser.add_argument_group(
        "PPO settings" if trains else "Changes to the stored settings"
    )
    group.add_argument("--model.env", type=str, metavar="ID", help=_ENV_HELP)
    for name, field in _fields(Settings, "--model."):
        is_mapping = field.default is dataclasses.MISSING
        default = {} if is_mapping else field.default
        explanation = f"{field.metadata['help']} Takes {field.metadata['rule'].expects}."
        group.add_argument(
            name,
            # A typed mapping also takes its entries one by one: --model.env_options.kwargs.g 9.8
            type=dict[str, Any] if is_mapping else _AsTyped(),
            default=list(default) if isinstance(default, tuple) else default,
            metavar="VALUE",
            help=explanation if trains or name.endswith(_FOR_PLAYING) else argparse.SUPPRESS,
        )


def add_plot_arguments(parser: LightningArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", help="Folders of runs, or folders that hold them.")
    parser.add_argument("--output", type=str, default="plot.png", help="A .png, .svg or .pdf.")
    parser.add_argument("--x", choices=["steps", "time"], default="steps", help="The x axis.")
    parser.add_argument("--metric", type=str, default="rollout/ep_rew_mean", help="The y axis.")
    parser.add_argument(
        "--diagnostics", action="store_true", help="One run's KL, entropy, losses and so on."
    )


def model_arguments(config: Namespace) -> dict[str, Any]:
    model = config.get("model")
    return model.as_dict() if isinstance(model, Namespace) else {}
