"""Merges config files and command-line flags into the arguments of the module.

Each config or flag becomes a list of assignments, which are applied in order on top of a
checkpoint's settings. A group, such as `network`, is never replaced whole: only the settings in it
are assigned. A setting that is a mapping replaces an earlier one, and a dotted name such as
`env_options.kwargs.length` changes one entry of it.
"""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppo_lightning.checkpoint.subclasses import own_parameters
from ppo_lightning.cli.launch.trainer_options import TrainerOptions
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.options import GROUPS, Settings
from ppo_lightning.settings.rules import (
    BOOLEAN,
    TEXT,
    Options,
    fields_of,
    integer,
    number,
    unknown_setting,
)
from ppo_lightning.settings.yaml_text import YamlSizeLimit, parse_value, read_file

_TEXT_SETTINGS = ("env", "init_from", "evaluation.env")
_MAPPINGS: tuple[str, ...] = (
    "env_options.kwargs",
    "evaluation.kwargs",
    "agents.groups",
    "sets.choose_from",
)
_MAPPINGS += ("agents.fixed", "constraints")
_RULES = {"int": integer(), "float": number(), "bool": BOOLEAN, "str": TEXT}


class Assignment(NamedTuple):
    """A value that a config or a flag gives to one setting, named by its dotted name.

    `text` is the value as it was typed, if it came from a flag. `source` tells the assignments of
    one config from those of another, and is None for a flag.
    """

    name: str
    value: Any
    text: str | None = None
    source: int | None = None


@dataclass
class MergedConfig:
    """Everything that the user gave in config files and flags, kept in the order given.

    `model` holds the assignments to the module's arguments, `module` names a subclass of
    `PPOModule`, `trainer` holds the Trainer's options, and `files` lists the files that were read.
    """

    model: list[Assignment] = field(default_factory=list)
    module: str | type | None = None
    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    # What the configs hold besides `model`, `module` and `trainer`.
    others: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    def add_flag(self, flag: str, text: str) -> None:
        """Add a `--module`, `--trainer.*` or `--model.*` flag, with its value as it was typed."""
        if flag == "--module":
            self.module = text
        elif flag.startswith("--trainer"):
            self.trainer.add_flag(flag, text)
        else:
            self.model += assignments(flag.removeprefix("--model"), parse_value(text, flag), text)

    def add_config(
        self,
        source: str | Mapping[str, Any],
        command: str = "fit",
        commands: Sequence[str] = ("fit",),
    ) -> dict[str, Any]:
        """Add a config from a file name, YAML text or a mapping, and return its other entries.

        The other entries are those besides `model`, `module` and `trainer`, and also go into
        `others`. The config may have a section for each of the `commands`. Only that of `command`
        is applied, after the top level, and `tune` takes the section of `fit`.
        """
        if isinstance(source, str):
            config, label = read_config(source), source
            self.files += [] if _is_inline(source) else [source]
        else:
            config, label = dict(source), "the config"
        own = config.get("fit" if command == "tune" else command) or {}
        if not isinstance(own, Mapping):
            raise PPOError(f"A command's section in {label:.80} must hold sections such as model.")
        others = self._add_sections(config, label, commands)
        others |= self._add_sections(own, label, commands)
        self.others |= others
        return others

    def _add_sections(
        self, sections: Mapping[str, Any], label: str, commands: Sequence[str]
    ) -> dict[str, Any]:
        """Merge a config's `model`, `module` and `trainer` sections, and return the rest."""
        others, source = {}, len(self.model)
        for key, value in sections.items():
            section, _, name = str(key).partition(".")
            if section == "model":
                found = assignments(f".{name}" * bool(name), value)
                self.model += [one._replace(source=source) for one in found]
            elif key == "module":
                self.module = value if value is None or isinstance(value, type) else str(value)
            elif section == "trainer":
                self.trainer.add_section({name: value} if name else value, label, self.files)
            elif key not in commands:
                others[key] = value
        return others

    def has_flag(self, name: str) -> bool:
        """Return whether a command-line flag, and not just a config file, gave this setting.

        The two are told apart because one config may serve many commands.
        """
        return any(one.name == name and one.source is None for one in self.model)

    def drop_seed_of_configs(self) -> None:
        """Drop any `model.seed` that came from a config, so that `--seed_everything` decides.

        A `--model.seed` flag is kept.
        """
        self.model = [one for one in self.model if one.name != "seed" or one.source is None]

    def inference_arguments(self, cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the module's arguments for a command that runs a checkpoint without training.

        Such a command makes only the evaluation environment. So `env` and `env_options` replace
        what the checkpoint, or an earlier config, says of it under `evaluation`. Within one config,
        or one sequence of flags, `evaluation` still wins, as it does in a fit.
        """
        so_far = MergedConfig()
        for _, group in itertools.groupby(self.model, lambda one: one.source):
            for one in (together := list(group)):
                earlier = so_far.arguments(cls, stored).get("evaluation", {})
                so_far.model += _evaluation_changes(one, {**stored["evaluation"], **earlier})
            so_far.model += together
        return so_far.arguments(cls, stored)

    def check_settings(self) -> None:
        """Raise for an unknown or invalid setting, without importing PyTorch.

        Nothing is checked if a subclass is named, since it may have arguments of its own.
        """
        if self.module is None:
            Settings.among(self.arguments(None, {}))

    def arguments(self, cls: type | None, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the user's settings as nested keyword arguments for the module class `cls`.

        Configs and flags apply in the order given, and only the arguments that they set are
        returned. `stored` holds a checkpoint's hyperparameters, whose mappings a dotted name may
        add to.
        """
        own = own_parameters(cls) if cls else {}
        known = ["env", *(name for name, _ in fields_of(Settings)), *own]
        values: dict[str, Any] = {}
        for name, value, text, _ in self.model:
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
                YamlSizeLimit(f"model.{setting}").add(depth=name.count("."))
                earlier = values.get(setting, entry(stored, setting))
                value = _with_entry(earlier, name[len(setting) + 1 :].split("."), value)
            values[setting] = value
        arguments: dict[str, Any] = {}
        for name, value in values.items():
            arguments = _with_entry(arguments, name.split("."), value)
        return arguments


def _evaluation_changes(given: Assignment, evaluation: Mapping[str, Any]) -> Iterator[Assignment]:
    """Yield the changes that make the user's environment setting `given` apply in evaluation too.

    Otherwise the earlier `evaluation` settings would override it.
    """
    name, value, overrides = given.name, given.value, evaluation["kwargs"]
    overrides = overrides if isinstance(overrides, Mapping) else {}
    if name == "env" and evaluation["env"] is not None:
        yield Assignment("evaluation.env", None)
    elif name == "env_options.max_episode_steps" and value and "max_episode_steps" in overrides:
        yield Assignment("evaluation.kwargs.max_episode_steps", value)
    elif name == "env_options.kwargs" and isinstance(value, Mapping) and overrides:
        yield Assignment(
            "evaluation.kwargs", {k: v for k, v in overrides.items() if k not in value}
        )
    elif name.startswith("env_options.kwargs.") and overrides:
        path = name.split(".")[2:]
        # Assigned even if unchanged, because the loader gets `env_options.kwargs` whole, and
        # would take its stored entries for new ones.
        changed = _with_entry(overrides, path, value) if path[0] in overrides else overrides
        yield Assignment("evaluation.kwargs", changed)


def entry(mapping: Any, name: str) -> Any:
    """Return the value at a dotted name in nested mappings, or None if there is none."""
    for key in name.split("."):
        mapping = mapping.get(key) if isinstance(mapping, Mapping) else None
    return mapping


def _with_entry(mapping: Any, path: Sequence[str], value: Any) -> dict[str, Any]:
    """Return a copy of nested mappings in which the entry at `path` is set to `value`."""
    entries, (key, *deeper) = dict(mapping) if isinstance(mapping, Mapping) else {}, path
    return entries | {key: _with_entry(entries.get(key), deeper, value) if deeper else value}


def read_config(source: str) -> dict[str, Any]:
    """Read a config from a file name or from YAML text, and return its sections.

    A Stable-Baselines3 model or an RL Zoo file is refused with advice on how to import it.
    """
    if not _is_inline(source) and source.endswith(".zip"):
        raise PPOError(
            f"{source} is no config. If it is a model of Stable-Baselines3, import it in "
            "Python: PPOModule.from_sb3(path, env)."
        )
    config = parse_value(source, "The config") if _is_inline(source) else read_file(source)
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
    return config


def _is_inline(source: str) -> bool:
    """Return whether `source` is YAML text, as opposed to a file name."""
    return source.lstrip().startswith("{") or "\n" in source


def assignments(place: str, value: Any, text: str | None = None) -> Iterator[Assignment]:
    """Flatten a part of a config's `model` section into one name-value `Assignment` per setting.

    `value` is that part, and `place` is its name after `model`, with the dot, such as `.network`.
    """
    if place and place[1:] not in GROUPS:
        yield Assignment(place[1:], value, text)
    elif isinstance(value, Options):
        yield from assignments(place, value.given_values())
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from assignments(f"{place}.{key}", item)
    elif value is not None:
        raise PPOError(f"model{place} must be a mapping of settings, not {value!r:.80}.")
