"""Writes `config.yaml` and the metrics into the run folder of `ppo-lightning fit`."""

import functools
import itertools
import re
import shlex
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from ppo_lightning.callbacks import private
from ppo_lightning.checkpoint.atomic import local_path, replacing
from ppo_lightning.errors import PPOError
from ppo_lightning.run.metrics_file import CONFIG_FILE, MetricsWriter, Row
from ppo_lightning.settings.references import to_plain
from ppo_lightning.settings.yaml_text import read_file


def folder_to_continue(ckpt_path: str | None, root: str | None) -> Path | None:
    """Return the run folder in which a resumed fit continues, or None if it needs a new one.

    A run's `last.ckpt` continues in its own folder, unless the user asks for another `root`.
    """
    path = Path(local_path(ckpt_path or ".") or ".").resolve()
    folder = path.parent.parent
    is_last = path.parts[-2:] == ("checkpoints", "last.ckpt") and (folder / CONFIG_FILE).is_file()
    if not is_last:
        return None
    if root is None or folder.is_relative_to(Path(local_path(root) or root).resolve()):
        return folder
    # A root that only comes from the run's own config is no request to leave a moved folder.
    match read_file(folder / CONFIG_FILE):
        case {"trainer": {"default_root_dir": own_root}} if own_root == root:
            return folder
    return None


class FolderLogger(CSVLogger):
    """Logs metrics to a new run folder, `ROOT/ENV_N`, or to the folder of a resumed run.

    Lightning's own `CSVLogger` would delete the metrics that it finds in a folder.
    """

    def __init__(self, root: str, env: str, continued: Path | None) -> None:
        super().__init__(continued.parent if continued else root, name="")
        self._stem = re.sub(r"[^\w-]+", "_", env.rpartition(":")[2])[:100]
        self._continued, self._told = continued, set[str]()
        self._rows: list[Row] = []
        self._writer: MetricsWriter | None = None
        self._step = 0

    @rank_zero_only
    def begin_at(self, env_steps: int) -> None:
        """Start writing the metrics files, and drop rows logged past `env_steps` before a resume.

        Nothing is written before this call.
        """
        self._writer, self._step = MetricsWriter(Path(self.log_dir), env_steps), env_steps

    @functools.cached_property
    def version(self) -> str:
        """The name of the run's folder. For a new run, the first access creates the folder."""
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
        """Do nothing, because `SaveConfig` writes the settings to `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self._step = self._step if step is None else step
        plain = {k: float(v) if hasattr(v, "item") else v for k, v in metrics.items()}
        self._rows.append(plain | {"step": self._step})

    def save(self) -> None:
        """Write the buffered rows. A failure is reported once, and does not stop the run."""
        if self._writer is None:
            return
        rows, self._rows = self._rows, []
        try:
            self._writer.add(rows)
        except (OSError, PPOError) as error:
            if (message := str(error)) not in self._told:
                self._told.add(message)
                rank_zero_info(f"The metrics are not all written, and the run goes on. {message}")

    def finalize(self, status: str) -> None:
        self.save()


class SaveConfig(Callback):
    """Writes `config.yaml` with the settings in force and the seed, so that it repeats the run."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self._path = Path(trainer.log_dir or trainer.default_root_dir, CONFIG_FILE)
        if isinstance(trainer.logger, FolderLogger):
            # Only now is the run locked, and its checkpoint loaded.
            trainer.logger.begin_at(module.env_steps)

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if private.is_fast_dev_run(trainer):
            # A `fast_dev_run` has no folder of its own.
            return
        config = {**self._config, "model": to_plain(dict(module.hparams))}
        text = yaml.safe_dump(config, sort_keys=False, encoding="utf-8")
        self._keep_earlier(text)
        with replacing(self._path) as file:
            file.write(text)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_hyperparams({"trainer": config["trainer"]})

    def _keep_earlier(self, text: bytes) -> None:
        """Back up an existing `config.yaml` as `config.N.yaml` if it differs from `text`.

        No checkpoint holds the Trainer's options, so they would otherwise be lost.
        """
        if self._path.exists() and (earlier := self._path.read_bytes()) != text:
            copies = (self._path.with_suffix(f".{number}.yaml") for number in itertools.count(1))
            with replacing(next(path for path in copies if not path.exists())) as file:
                file.write(earlier)

    def resume_command(self, checkpoint: str) -> str:
        """Return the shell command that resumes this run from `checkpoint`."""
        flags = ["--config", str(self._path.resolve()), "--ckpt_path", checkpoint]
        return shlex.join(["ppo-lightning", "fit", *flags])
