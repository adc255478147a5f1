"""What the user wrote, in configs and in flags, and the one way in which it all merges.

Each is a list of assignments, made in order over a checkpoint's settings. A group, such as
`network`, is no value: only the settings in it are assigned. A mapping replaces an earlier one,
and a dotted name such as `env_options.kwargs.length` changes one entry of it.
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
    """One setting's value. `text` is the value as it was typed, if it came from a flag.

    `source` tells the assignments of one config from those of another, and is None for a flag.
    """

    name: str
    value: Any
    text: str | None = None
    source: int | None = None


@dataclass
class MergedConfig:
    model: list[Assignment] = field(default_factory=list)
    module: str | type | None = None
    trainer: TrainerOptions = field(default_factory=TrainerOptions)
    # What the configs hold besides those three.
    others: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    def add_flag(self, flag: str, text: str) -> None:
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
        env_actions: Sequence[str] = ("fit",),
    ) -> dict[str, Any]:
        """It may have a section for each of the `env_actions`. Returns what it adds to `others`."""
        if isinstance(source, str):
            config, label = read_config(source), source
            self.files += [] if _is_inline(source) else [source]
        else:
            config, label = dict(source), "the config"
        own = config.get("fit" if command == "tune" else command) or {}
        if not isinstance(own, Mapping):
            raise PPOError(f"A command's section in {label:.80} must hold sections such as model.")
        others = self._add_sections(config, label, env_actions)
        others |= self._add_sections(own, label, env_actions)
        self.others |= others
        return others

    def _add_sections(
        self, sections: Mapping[str, Any], label: str, env_actions: Sequence[str]
    ) -> dict[str, Any]:
        """Add `model`, `module` and `trainer`, and return the other entries."""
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
            elif key not in env_actions:
                others[key] = value
        return others

    def has_flag(self, name: str) -> bool:
        """Return whether a flag gave this setting, as opposed to a config that serves many uses."""
        return any(one.name == name and one.source is None for one in self.model)

    def drop_seed_of_configs(self) -> None:
        """Leave `model.seed` to `--seed_everything`, unless a flag gave that too."""
        self.model = [one for one in self.model if one.name != "seed" or one.source is None]

    def arguments_to_play(self, cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `arguments` of a command that plays a checkpoint and does not train.

        Such a command makes only the evaluation's environment. So `env` and `env_options` replace
        what the checkpoint, or an earlier config, says of it under `evaluation`. Within one config,
        or one row of flags, `evaluation` still wins, as it does in a fit.
        """
        so_far = MergedConfig()
        for _, group in itertools.groupby(self.model, lambda one: one.source):
            for one in (together := list(group)):
                earlier = so_far.arguments(cls, stored).get("evaluation", {})
                so_far.model += _in_evaluation(one, {**stored["evaluation"], **earlier})
            so_far.model += together
        return so_far.arguments(cls, stored)

    def check_settings(self) -> None:
        """What can be refused before PyTorch is imported."""
        if self.module is None:
            Settings.among(self.arguments(None, {}))

    def arguments(self, cls: type | None, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `cls` that were assigned. `stored` has the mappings that may be added to."""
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


def _in_evaluation(given: Assignment, evaluation: Mapping[str, Any]) -> Iterator[Assignment]:
    """Yield the changes to the `evaluation` settings that keep them from hiding `given`."""
    name, value, hiding = given.name, given.value, evaluation["kwargs"]
    hiding = hiding if isinstance(hiding, Mapping) else {}
    if name == "env" and evaluation["env"] is not None:
        yield Assignment("evaluation.env", None)
    elif name == "env_options.max_episode_steps" and value and "max_episode_steps" in hiding:
        yield Assignment("evaluation.kwargs.max_episode_steps", value)
    elif name == "env_options.kwargs" and isinstance(value, Mapping) and hiding:
        yield Assignment("evaluation.kwargs", {k: v for k, v in hiding.items() if k not in value})
    elif name.startswith("env_options.kwargs.") and hiding:
        path = name.split(".")[2:]
        # Named even where nothing is hidden, because the loader gets `env_options.kwargs` whole,
        # and would take its stored entries for new ones.
        changed = _with_entry(hiding, path, value) if path[0] in hiding else hiding
        yield Assignment("evaluation.kwargs", changed)


def entry(mapping: Any, name: str) -> Any:
    for key in name.split("."):
        mapping = mapping.get(key) if isinstance(mapping, Mapping) else None
    return mapping


def _with_entry(mapping: Any, path: Sequence[str], value: Any) -> dict[str, Any]:
    entries, (key, *deeper) = dict(mapping) if isinstance(mapping, Mapping) else {}, path
    return entries | {key: _with_entry(entries.get(key), deeper, value) if deeper else value}


def read_config(source: str) -> dict[str, Any]:
    """`source` is a file's name, or YAML text."""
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
    return source.lstrip().startswith("{") or "\n" in source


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
