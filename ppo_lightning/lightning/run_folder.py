"""A run's folder, as the command makes it: `config.yaml`, `metrics.csv` and `checkpoints/`."""

import contextlib
import csv
import functools
import io
import itertools
import math
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from ppo_lightning.errors import PPOError
from ppo_lightning.files.atomic import local_path, replacing
from ppo_lightning.files.metrics_file import CONFIG_FILE, METRICS_FILE, read_rows
from ppo_lightning.lightning import private
from ppo_lightning.settings.references import to_plain
from ppo_lightning.settings.yaml_text import read_file

# Rows that could not be added by the end of a fit wait here for the next.
_UNSAVED_FILE = "metrics-unsaved.csv"


def folder_to_continue(ckpt_path: str | None, root: str | None) -> Path | None:
    """A run's `last.ckpt` continues in its own folder, unless another `root` is asked for."""
    path = Path(local_path(ckpt_path or ".") or ".").resolve()
    folder = path.parent.parent
    is_last = path.parts[-2:] == ("checkpoints", "last.ckpt") and (folder / CONFIG_FILE).is_file()
    if not is_last:
        return None
    if root is None or folder.is_relative_to(Path(local_path(root) or root).resolve()):
        return folder
    # The run's own config names a root too, but that is no wish to leave a folder that has moved.
    match read_file(folder / CONFIG_FILE):
        case {"trainer": {"default_root_dir": own_root}} if own_root == root:
            return folder
    return None


class FolderLogger(CSVLogger):
    """Writes to `ROOT/ENV_N`, or goes on in the folder of a run that is resumed.

    Lightning's own logger deletes the metrics that it finds in a folder.
    """

    def __init__(self, root: str, env: str, continued: Path | None) -> None:
        super().__init__(continued.parent if continued else root, name="")
        self._stem = re.sub(r"[^\w-]+", "_", env.rpartition(":")[2])[:100]
        self._continued, self._told = continued, set[str]()
        # Rows past this are dropped from the file: those steps are taken again.
        self.resumed_at: float = math.inf
        self._rows: list[dict[str, Any]] = []
        self._columns: list[str] = []
        self._size = 0

    @functools.cached_property
    def version(self) -> str:
        if self._continued:
            return self._continued.name
        if rank_zero_only.rank > 0:  # type: ignore[attr-defined]
            return self._stem
        for number in itertools.count(1):
            name = f"{self._stem}_{number}"
            try:
                # Making the folder claims the name, so parallel runs cannot clash.
                Path(self.root_dir, name).mkdir(parents=True)
                return name
            except OSError as error:
                if not Path(self.root_dir, name).exists():
                    raise PPOError(f"Cannot make a run's folder: {error}.") from error
        raise AssertionError

    @property
    def experiment(self) -> None:
        return None

    def log_hyperparams(self, params: Any = None) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self._rows.append(
            {
                "step": step,
                **{
                    name: float(value) if hasattr(value, "item") else value
                    for name, value in metrics.items()
                },
            }
        )

    @rank_zero_only
    def save(self) -> None:
        """Rows that cannot be written are kept for the next time."""
        if not self._rows:
            return
        path = Path(self.log_dir, METRICS_FILE)
        try:
            if self._columns and all(row.keys() <= {*self._columns} for row in self._rows):
                self._append(path)
            else:
                self._rewrite(path)
        except (OSError, PPOError) as error:
            cause = getattr(error.__cause__ or error, "strerror", error)
            self._tell(f"Cannot write {path}: {cause}. Training and its checkpoints go on.")
        else:
            self._rows = []

    def _append(self, path: Path) -> None:
        if (stat := path.stat()).st_size != self._size:
            # A spreadsheet has saved it meanwhile, perhaps in a dialect of its own.
            return self._rewrite(path)
        try:
            with path.open("ab") as file:
                file.write(_as_csv(self._rows, self._columns))
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, stat.st_size)
            raise
        self._size = path.stat().st_size

    def _rewrite(self, path: Path) -> None:
        unsaved = path.with_name(_UNSAVED_FILE)
        earlier = [*self._read(path), *self._read(unsaved)]
        rows = [row for row in earlier if int(row["step"]) <= self.resumed_at] + self._rows
        self._columns = _write(path, rows)
        self._size, self.resumed_at = path.stat().st_size, math.inf
        unsaved.unlink(missing_ok=True)

    def _read(self, path: Path) -> list[dict[str, Any]]:
        try:
            return read_rows(path) if path.exists() else []
        except PPOError as error:
            if isinstance(error.__cause__, OSError):
                raise
            names = (path.with_name(f"metrics-unreadable-{n}.csv") for n in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            self._tell(f"{error} It is kept as {kept.name}, and a new file starts.")
            return []

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            rank_zero_info(message)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self.save()
        with contextlib.suppress(OSError, PPOError):
            if self._rows:
                path = Path(self.log_dir, _UNSAVED_FILE)
                earlier = [row for row in self._read(path) if int(row["step"]) <= self.resumed_at]
                _write(path, earlier + self._rows)
                self._tell(f"The latest rows are in {path}. A resume moves them back.")
                self._rows = []


def _write(path: Path, rows: list[dict[str, Any]]) -> list[str]:
    columns = sorted({name for row in rows for name in row})
    with replacing(path) as file:
        file.write(_as_csv([dict(zip(columns, columns, strict=True)), *rows], columns))
    return columns


def _as_csv(rows: list[dict[str, Any]], columns: list[str]) -> bytes:
    csv.DictWriter(text := io.StringIO(), columns).writerows(rows)
    return text.getvalue().encode()


class SaveConfig(Callback):
    """Writes the settings in force, drawn seed included, so that the file repeats the run."""

    def __init__(self, config: dict[str, Any], env_steps: Callable[[], int]) -> None:
        self._config, self._env_steps = config, env_steps

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._path = Path(trainer.log_dir or trainer.default_root_dir, CONFIG_FILE)
        if isinstance(trainer.logger, FolderLogger):
            # Only now is the run locked, and its checkpoint loaded.
            trainer.logger.resumed_at = self._env_steps()

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if private.is_fast_dev_run(trainer):
            # It has no folder of its own.
            return
        config = {**self._config, "model": to_plain(dict(module.hparams))}
        with replacing(self._path) as file:
            yaml.safe_dump(config, file, sort_keys=False, encoding="utf-8")
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams({"trainer": config["trainer"]})

    def resume_command(self, checkpoint: str) -> str:
        return shlex.join(
            [
                "ppo-lightning",
                "fit",
                "--config",
                str(self._path.resolve()),
                "--ckpt_path",
                checkpoint,
            ]
        )
