"""A config that is run many times, with other seeds and settings."""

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

# A file, or its sections, or the arguments of the module alone.
ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class RunConfig:
    module: type[PPOModule]
    model: dict[str, Any]
    trainer: dict[str, Any]
    # Those that it was read from.
    files: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: ConfigLike) -> Self:
        if not isinstance(source, Mapping):
            source = os.fspath(source)
        elif "model" not in source:
            source = {"model": source}
        (given := MergedConfig()).add_config(source)
        return cls.of(given)

    @classmethod
    def of(cls, given: MergedConfig) -> Self:
        # A run's config.yaml has these. Each run here gets a seed of its own.
        for name in given.others.keys() - {"seed_everything"}:
            if given.others[name] or name not in ("ckpt_path", "allow_import"):
                raise unknown_setting(name, ["model", "module", "trainer"])
        module = named_class(given.module)
        return cls(module, given.arguments(module, {}), given.trainer.section, tuple(given.files))

    def given(self) -> MergedConfig:
        sections = {"module": self.module, "model": self.model, "trainer": self.trainer}
        (given := MergedConfig()).add_config(sections)
        return given

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """`settings` are by their dotted names."""
        given = self.given()
        given.model += assignments("", settings)
        return self.of(given)

    def build(self) -> PPOModule:
        """The untrained module. Making it checks the settings and the environment."""
        env = self.model.get("env")
        if env is None and self.module is PPOModule:
            raise PPOError("The config names no environment. Give env under `model:`.")
        if not (env is None or isinstance(env, str) or callable(env)):
            raise PPOError("Each run needs an environment of its own. Give an id or a factory.")
        return subclasses.construct(self.module, self.model, self.model)

    def settings(self) -> Settings:
        """Those that were given, checked without making an environment."""
        return Settings.among(self.model)

    def plain(self) -> dict[str, Any]:
        """As a file for `fit` holds it."""
        name = importable_name(self.module) or to_plain(self.module)
        sections = {
            "module": None if self.module is PPOModule else name,
            "model": plain_arguments(self.model),
            "trainer": to_plain(self.trainer),
        }
        return {key: section for key, section in sections.items() if section}


def require_no_input(output: Path, configs: list[RunConfig], *more: Any) -> None:
    """Any text in a config may name a file that its runs read."""
    named = _texts([to_plain(more), *([one.files, one.plain()] for one in configs)])
    if any(_is_same_file(output, name) for name in named):
        raise PPOError(f"{output} is what the search starts from. Give out another name.")


def _texts(plain: Any) -> Iterator[str]:
    if isinstance(plain, str):
        yield plain
    elif isinstance(plain, dict | list | tuple):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from _texts(item)


def _is_same_file(path: Path, name: str) -> bool:
    try:
        return path.samefile(Path(name).expanduser())
    except (OSError, ValueError, RuntimeError):
        return False
