"""Defines `RunConfig`, a config that `tune` and `compare` train with many seeds and settings."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ppo_lightning.checkpoint import subclasses
from ppo_lightning.checkpoint.content import plain_arguments
from ppo_lightning.cli.launch.config import MergedConfig, assignments
from ppo_lightning.cli.launch.modules import named_class
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.references import importable_name, to_plain
from ppo_lightning.settings.rules import unknown_setting

# A config file, a mapping of its sections, or a mapping of the module's arguments alone.
ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """Describes a training run: the module's class, its arguments and the Trainer options."""

    module: type[PPOModule]
    model: dict[str, Any]
    trainer: dict[str, Any]
    # The files that the config was read from.
    files: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: ConfigLike) -> Self:
        """Read a config from a file, a mapping of sections, or a mapping of module arguments."""
        if not isinstance(source, Mapping):
            source = os.fspath(source)
        elif "model" not in source:
            source = {"model": source}
        (given := MergedConfig()).add_config(source)
        return cls.of(given)

    @classmethod
    def of(cls, given: MergedConfig) -> Self:
        """Build a config from merged files and flags. Unknown sections are refused."""
        # A run's config.yaml has these. Each run here gets a seed of its own.
        for name in given.others.keys() - {"seed_everything"}:
            if given.others[name] or name not in ("ckpt_path", "allow_import"):
                raise unknown_setting(name, ["model", "module", "trainer"])
        module = named_class(given.module)
        return cls(module, given.arguments(module, {}), given.trainer.section, tuple(given.files))

    def given(self) -> MergedConfig:
        """Return this config as a `MergedConfig`, to which more flags can be added."""
        sections = {"module": self.module, "model": self.model, "trainer": self.trainer}
        (given := MergedConfig()).add_config(sections)
        return given

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy of this config with `settings`, given by their dotted names, applied."""
        given = self.given()
        given.model += assignments("", settings)
        return self.of(given)

    def build(self) -> PPOModule:
        """Build the untrained module, which also checks the settings and the environment."""
        env = self.model.get("env")
        if env is None and self.module is PPOModule:
            raise PPOError("The config names no environment. Give env under `model:`.")
        if not (env is None or isinstance(env, str) or callable(env)):
            raise PPOError("Each run needs an environment of its own. Give an id or a factory.")
        return subclasses.construct(self.module, self.model, self.model)

    def settings(self) -> Settings:
        """Return the config's validated `Settings`, without making an environment."""
        return Settings.among(self.model)

    def plain(self) -> dict[str, Any]:
        """Return the config's sections as plain values, as a YAML file for `fit` holds them."""
        name = importable_name(self.module) or to_plain(self.module)
        sections = {
            "module": None if self.module is PPOModule else name,
            "model": plain_arguments(self.model),
            "trainer": to_plain(self.trainer),
        }
        return {key: section for key, section in sections.items() if section}


def refuse_overwriting_input(output: Path, configs: list[RunConfig], *more: Any) -> None:
    """Raise if writing `output` would overwrite a file that the configs, or `more`, name.

    Every string in a config is tested, since any of them may name a file that its runs read.
    """
    named = _texts([to_plain(more), *([one.files, one.plain()] for one in configs)])
    if any(_is_same_file(output, name) for name in named):
        raise PPOError(f"{output} is what the search starts from. Give `out` another name.")


def _texts(plain: Any) -> Iterator[str]:
    """Yield every string among the values of nested dicts, lists and tuples."""
    if isinstance(plain, str):
        yield plain
    elif isinstance(plain, dict | list | tuple):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from _texts(item)


def _is_same_file(path: Path, name: str) -> bool:
    """Return whether `name`, which may be any text, is a path to the existing file `path`."""
    try:
        return path.samefile(Path(name).expanduser())
    except (OSError, ValueError, RuntimeError):
        return False
