"""Collects the Trainer's options for jsonargparse, which later reads them by their types."""

import json
import os
from pathlib import Path
from typing import Any

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.rules import DecimalPointNumber, integer
from ppo_lightning.settings.yaml_text import YamlSizeLimit, parse_value, read_file

# A placeholder for the `save_dir` of a logger that needs one and was given none.
RUNS_FOLDER = "<the run's folder>"
_NEED_A_FOLDER = ("TensorBoardLogger", "CSVLogger")
_YAML_FILES = (".yaml", ".yml", ".json")
_TAKE_A_FILE = (
    "--trainer",
    *(f"--trainer.{name}" for name in ("callbacks", "logger", "plugins", "profiler", "strategy")),
)


class TrainerOptions:
    """The options for Lightning's Trainer that configs and flags gave, before they are parsed."""

    def __init__(self) -> None:
        # The options as arguments for jsonargparse, in the order in which they were given.
        self.args: list[str] = []
        # The same options, as a config's `trainer` section.
        self.section: dict[str, Any] = {}
        # The names of the options that were typed as flags.
        self.flags: list[str] = []

    def add_flag(self, flag: str, text: str) -> None:
        """Add a `--trainer` or `--trainer.*` flag, with its value as it was typed."""
        _check_limits(text, YamlSizeLimit(flag), Path(), flag)
        self.args.append(f"{flag}={text}")
        self.flags.append(flag)
        if flag.startswith("--trainer.logger") and text.endswith(_NEED_A_FOLDER):
            self.args.append(f"--trainer.logger.save_dir={RUNS_FOLDER}")
        name, value = flag.partition(".")[2], parse_value(text)
        if name:
            self.section[name] = value
        else:
            self.section |= _read_section(
                value if isinstance(value, dict) else read_file(text), text, []
            )

    def add_section(self, section: Any, source: str, files: list[str]) -> None:
        """Add the `trainer` section of the config `source`. Files that it names join `files`."""
        options = _read_section(section, source, files)
        _check_limits(options, YamlSizeLimit(f"trainer in {source:.80}"), Path())
        self.args.append(f"--config={json.dumps({'trainer': options}, default=str)}")
        self.section |= options


def _check_limits(
    value: Any, size: YamlSizeLimit, folder: Path, flag: str = "", depth: int = 0
) -> None:
    """Raise if an option's value, with the files that it names, is too large or too deep.

    jsonargparse has no such limits. It reads text as YAML again, and a file name as that file's
    content, so this function follows both.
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
        if names_a_file and os.path.isfile(path := folder / os.path.expanduser(value)):  # noqa: PTH111, PTH113
            inner, folder = [read_file(path)], path.parent
        elif (parsed := parse_value(value, size.name)) != value:
            inner = [parsed]
    for item in inner:
        _check_limits(item, size, folder, depth=depth + 1)


def _read_section(section: Any, source: str, files: list[str]) -> dict[str, Any]:
    """Return a `trainer` section as a mapping of options, reading any YAML files that it names.

    The section, and each option in it, may be a file beside the config. Those are added to `files`.
    """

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
        if isinstance(value, DecimalPointNumber) and name.startswith(("max_", "min_", "log_every")):
            integer().apply(f"trainer.{name}", value)
    if "logger" in options:
        options["logger"] = _with_a_folder(options["logger"])
    return options


def _with_a_folder(logger: Any) -> Any:
    """Return the `logger` option with a placeholder `save_dir` for each logger that needs one."""
    if isinstance(logger, list):
        return [_with_a_folder(one) for one in logger]
    spec = {"class_path": logger} if isinstance(logger, str) else logger
    if not (isinstance(spec, dict) and str(spec.get("class_path")).endswith(_NEED_A_FOLDER)):
        return logger
    return spec | {"init_args": {"save_dir": RUNS_FOLDER, **(spec.get("init_args") or {})}}
