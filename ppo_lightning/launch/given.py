"""What the user wrote, in configs and in flags, and the one way in which it all merges.

Each is a list of assignments, made in order over a checkpoint's settings. A group, such as
`network`, is no value: only the settings in it are assigned. A mapping replaces an earlier one,
and a dotted name such as `env_options.kwargs.length` changes one entry of it.
"""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint.subclasses import own_parameters
from ppo_lightning.settings.options import GROUPS, Settings
from ppo_lightning.settings.rules import (
    BOOLEAN,
    TEXT,
    Options,
    PointedNumber,
    fields_of,
    integer,
    number,
    unknown_setting,
)
from ppo_lightning.settings.yaml_text import Size, parse_value, read_file

_TEXT_SETTINGS = ("env", "init_from", "evaluation.env")
_MAPPINGS = ("env_options.kwargs", "evaluation.kwargs", "agents.groups")
# Stands for the `save_dir` of a logger that needs one and was given none.
RUNS_FOLDER = "<the run's folder>"
_NEED_A_FOLDER = ("TensorBoardLogger", "CSVLogger")
_YAML_FILES = (".yaml", ".yml", ".json")
_TAKE_A_FILE = (
    "--trainer",
    *(f"--trainer.{name}" for name in ("callbacks", "logger", "plugins", "profiler", "strategy")),
)
_RULES = {"int": integer(), "float": number(), "bool": BOOLEAN, "str": TEXT}


class Assignment(NamedTuple):
    """`text` is the value as it was typed, if it came from a flag."""

    name: str
    value: Any
    text: str | None = None


@dataclass
class Given:
    """`rest` holds all but the `model` section, as arguments for the parser."""

    rest: list[str] = field(default_factory=list)
    model: list[Assignment] = field(default_factory=list)
    module: str | type | None = None
    # The Trainer's options that were named, whatever their values.
    trainer: set[str] = field(default_factory=set)
    # What the configs hold besides `model` and `module`. It is in `rest` too.
    sections: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    def check_settings(self) -> None:
        """What can be refused before PyTorch is imported. A checkpoint may name a subclass."""
        if self.module is None and "ckpt_path" not in str(self.rest):
            Settings(**{k: v for k, v in self.arguments(None, {}).items() if k != "env"})

    def arguments(self, cls: type | None, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `cls` that were assigned. `stored` has the mappings that may be added to."""
        own = own_parameters(cls) if cls else {}
        known = ["env", *(name for name, _ in fields_of(Settings)), *own]
        values: dict[str, Any] = {}
        for name, value, text in self.model:
            setting = next((one for one in known if f"{name}.".startswith(f"{one}.")), None)
            if setting is None or (setting != name and setting not in (*_MAPPINGS, *own)):
                raise unknown_setting(f"model.{name}", [f"model.{one}" for one in known])
            annotation = own[name].annotation if name in own else None
            kind = getattr(annotation, "__name__", annotation)
            if text is not None and value is not None and (name in _TEXT_SETTINGS or kind == "str"):
                value = text
            if kind in _RULES and value is not None:
                value = _RULES[kind].apply(name, value)
            if setting != name:
                Size(f"model.{setting}").add(depth=name.count("."))
                earlier = values.get(setting, entry(stored, setting))
                value = _with_entry(earlier, name[len(setting) + 1 :].split("."), value)
            values[setting] = value
        arguments: dict[str, Any] = {}
        for name, value in values.items():
            arguments = _with_entry(arguments, name.split("."), value)
        return arguments


def entry(mapping: Any, name: str) -> Any:
    for key in name.split("."):
        mapping = mapping.get(key) if isinstance(mapping, Mapping) else None
    return mapping


def _with_entry(mapping: Any, path: Sequence[str], value: Any) -> dict[str, Any]:
    entries, (key, *deeper) = dict(mapping) if isinstance(mapping, Mapping) else {}, path
    return entries | {key: _with_entry(entries.get(key), deeper, value) if deeper else value}


def read_command_line(args: Sequence[str], commands: Sequence[str]) -> Given:
    given, words = Given(), iter(args)
    command = next((word for word in args if word in commands), None)
    for word in words:
        flag, has_value, text = word.partition("=")
        is_ours = flag in ("-c", "--config", "--module") or f"{flag}.".startswith("--model.")
        if not is_ours:
            name = flag if word.startswith("--") else "".join(given.rest[-1:]).partition("=")[0]
            folder = Path() if name.startswith("--trainer") else None
            _check_limits(text if word.startswith("--") else word, Size(name or word), folder, name)
            if flag.startswith("--trainer."):
                given.trainer.add(flag.split(".")[1].rstrip("+"))
            if word == command and command not in given.rest:
                given.rest.insert(0, word)
            else:
                given.rest.append(word)
            if "--trainer.logger" in str(given.rest[-2:]) and word.endswith(_NEED_A_FOLDER):
                given.rest.append(f"--trainer.logger.save_dir={RUNS_FOLDER}")
            continue
        if not has_value:
            text = next(words, "--")
            if text.startswith("--"):
                raise PPOError(f"{flag} needs a value.")
        if flag == "--module":
            given.module = text
        elif flag in ("-c", "--config"):
            add_config(given, text, command, commands)
        else:
            given.model += assignments(flag.removeprefix("--model"), parse_value(text, flag), text)
    return given


def add_config(
    given: Given, source: str | Mapping[str, Any], command: str | None, commands: Sequence[str]
) -> None:
    """`source` is a file's name, YAML text, or what either would hold."""
    if isinstance(source, Mapping):
        config, source = dict(source), "the config"
    else:
        is_inline = source.lstrip().startswith("{") or "\n" in source
        if not is_inline and source.endswith(".zip"):
            raise PPOError(
                f"{source} is no config. If it is a model of Stable-Baselines3, import it in "
                "Python: PPOModule.from_sb3(path, env)."
            )
        config = parse_value(source, "The config") if is_inline else read_file(source)
        given.files += [] if is_inline else [source]
    if config is None:
        raise PPOError(f"The config file {source} is empty.")
    if not isinstance(config, dict):
        raise PPOError(f"{source} must hold sections such as `model:`, not {config!r:.80}.")
    if any(
        isinstance(one, dict) and "n_timesteps" in one for k, one in config.items() if k != "model"
    ):
        raise PPOError(
            f"{source} holds settings of the RL Zoo. Convert an entry first: ppo-lightning convert "
            f"{shlex.quote(source)} --env ID --out FILE"
        )
    # A config may have a section for each command, and may name the one to run.
    named = config.pop("subcommand", None) or next((key for key in config if key in commands), None)
    if named and not command and named not in given.rest:
        given.rest.insert(0, named)
    config |= config.get("fit" if command == "tune" else command or named or "") or {}
    rest: dict[str, Any] = {}
    for key, value in config.items():
        section, _, name = str(key).partition(".")
        if section == "model":
            given.model += assignments(f".{name}" * bool(name), value)
        elif key == "module":
            given.module = value if value is None or isinstance(value, type) else str(value)
        elif section == "trainer":
            options = _trainer_options({name: value} if name else value, source, given.files)
            given.trainer |= {option.partition(".")[0] for option in options}
            rest["trainer"] = rest.get("trainer", {}) | options
        elif key not in commands:
            rest[key] = value
    for key, value in rest.items():
        _check_limits(value, Size(f"{key} in {source:.80}"), Path() if key == "trainer" else None)
    if rest:
        trainer = given.sections.get("trainer", {}) | rest.get("trainer", {})
        given.sections |= rest | ({"trainer": trainer} if trainer else {})
        given.rest.append(f"--config={json.dumps(rest, default=str)}")


def _check_limits(
    value: Any, size: Size, folder: Path | None, flag: str = "", depth: int = 0
) -> None:
    """For what goes to jsonargparse, which has no limits.

    It reads text as YAML once more, and for the Trainer a file's name, from `folder`, as the file.
    """
    size.add(1, len(value) if isinstance(value, str) else 0, depth + flag.count("."))
    inner: Any = ()
    if isinstance(value, dict):
        inner = value.values()
        size.add(depth=depth + max((str(key).count(".") for key in value), default=0))
    elif isinstance(value, list):
        inner = value
    elif isinstance(value, str):
        names_a_file = value.endswith(_YAML_FILES) or flag.rstrip("+") in _TAKE_A_FILE
        if folder and names_a_file and os.path.isfile(path := folder / os.path.expanduser(value)):  # noqa: PTH111, PTH113
            inner, folder = [read_file(path)], path.parent
        elif (parsed := parse_value(value, size.name)) != value:
            inner = [parsed]
    for item in inner:
        _check_limits(item, size, folder, depth=depth + 1)


def _trainer_options(section: Any, source: str, files: list[str]) -> dict[str, Any]:
    """The section, and each option in it, may be a file beside the config. Those join `files`."""

    def read(value: Any) -> Any:
        if not (isinstance(value, str) and value.endswith(_YAML_FILES)):
            return value
        files.append(str(Path(source).parent / value))
        return read_file(files[-1])

    if not isinstance(section := read(section), dict):
        found = "is empty" if section is None else f"holds {section!r:.80}"
        raise PPOError(
            f"The `trainer:` section of {source} {found}. Indent options under it, or remove it."
        )
    options = {str(name): read(value) for name, value in section.items()}
    for name, value in options.items():
        if isinstance(value, PointedNumber) and name.startswith(("max_", "min_", "log_every")):
            integer().apply(f"trainer.{name}", value)
    if "logger" in options:
        options["logger"] = _with_a_folder(options["logger"])
    return options


def _with_a_folder(logger: Any) -> Any:
    if isinstance(logger, list):
        return [_with_a_folder(one) for one in logger]
    spec = {"class_path": logger} if isinstance(logger, str) else logger
    if not (isinstance(spec, dict) and str(spec.get("class_path")).endswith(_NEED_A_FOLDER)):
        return logger
    return spec | {"init_args": {"save_dir": RUNS_FOLDER, **(spec.get("init_args") or {})}}


def assignments(place: str, value: Any, text: str | None = None) -> Iterator[Assignment]:
    """`place` is what follows `model`, with its dot."""
    if place and place[1:] not in GROUPS:
        yield Assignment(place[1:], value, text)
    elif isinstance(value, Options):
        yield from assignments(place, value.given_values())
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from assignments(f"{place}.{key}", item)
    elif value is not None:
        raise PPOError(f"model{place} must be a mapping of settings, not {value!r:.80}.")
