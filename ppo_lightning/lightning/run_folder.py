"""A run's folder, as the command makes it: `config.yaml`, `metrics.csv` and `checkpoints/`."""

import csv
import functools
import io
import itertools
import re
import shlex
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ppo_lightning.checkpoint.file import replacing
from ppo_lightning.errors import PPOError
from ppo_lightning.references import to_plain
from ppo_lightning.yaml_text import read_file

CONFIG_FILE, METRICS_FILE = "config.yaml", "metrics.csv"


def folder_to_continue(ckpt_path: str | None, root: str | None) -> Path | None:
    """A run's `last.ckpt` continues in its own folder, unless another `root` is asked for."""
    path = Path(ckpt_path or ".").resolve()
    folder = path.parent.parent
    is_last = path.parts[-2:] == ("checkpoints", "last.ckpt") and (folder / CONFIG_FILE).is_file()
    if not is_last:
        return None
    # The run's own config names a root too, but that is no wish to leave a folder that has moved.
    own_root = ((read_file(folder / CONFIG_FILE) or {}).get("trainer") or {}).get(
        "default_root_dir"
    )
    stays = root is None or root == own_root or folder.is_relative_to(Path(root).resolve())
    return folder if stays else None


class FolderLogger(CSVLogger):
    """Writes to `ROOT/ENV_N`, or goes on in the folder of a run that is resumed at `steps`.

    Lightning's own logger deletes the metrics that it finds in a folder.
    """

    def __init__(self, root: str, env: str, continued: Path | None, steps: int) -> None:
        super().__init__(continued.parent if continued else root, name="")
        self._stem = re.sub(r"[^\w-]+", "_", env.rpartition(":")[2])[:100]
        self._continued, self._steps = continued, steps
        self._rows: list[dict[str, Any]] = []
        self._columns: list[str] = []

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
        if not self._rows:
            return
        path = Path(self.log_dir, METRICS_FILE)
        columns = sorted({*self._columns, *(name for row in self._rows for name in row)})
        if columns == self._columns:
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, columns).writerows(self._rows)
        else:
            rows = self._earlier_rows(path) + self._rows
            self._columns = sorted({name for row in rows for name in row})
            writer = csv.DictWriter(text := io.StringIO(), self._columns)
            writer.writeheader()
            writer.writerows(rows)
            with replacing(path) as whole:
                whole.write(text.getvalue().encode())
        self._rows = []

    def _earlier_rows(self, path: Path) -> list[dict[str, Any]]:
        """On a resume, rows past the checkpoint are dropped: those steps are taken again."""
        if not path.exists():
            return []
        text = path.read_text(encoding="utf-8-sig")
        # A kill can leave half a line at the end.
        rows = list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))
        return (
            rows if self._columns else [row for row in rows if int(row["step"] or 0) <= self._steps]
        )

    def finalize(self, status: str) -> None:
        self.save()


class SaveConfig(Callback):
    """Writes the settings in force, drawn seed included, so that the file repeats the run."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._path = Path(trainer.log_dir or trainer.default_root_dir, CONFIG_FILE)

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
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
