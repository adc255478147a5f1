"""Lets a job that SLURM requeues or torchrun restarts resume its own fits, and no other job's.

Lightning would resume any `hpc_ckpt_N.ckpt` in `default_root_dir`. Here each fit of a job has a
folder under `.slurm` or `.torchrun` there, with those files and a record of where its run is.
"""

import contextlib
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

import fsspec
import psutil
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import distributed

from ppo_lightning.callbacks import private
from ppo_lightning.callbacks.checkpoint_folders import RunPosition, exists, names_in
from ppo_lightning.callbacks.run_folder import FolderLogger
from ppo_lightning.callbacks.saving import RunCheckpoints
from ppo_lightning.checkpoint.atomic import local_path, replacing
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.settings.references import to_plain

_RECORD, _SAVES = "run.json", "hpc_ckpt_*.ckpt"


class ClusterJob(Callback):
    """Finds where a fit left off before its SLURM or torchrun job was restarted.

    If an earlier start of the job began this fit, `look_up` sets `checkpoint` to the file to resume
    from, and `folders` to the record of the run's id and its checkpoint and log folders.
    """

    def __init__(self) -> None:
        self.teardown()

    def teardown(self, *_: object, **__: object) -> None:
        """Forget the fit that was looked up, so that the next fit looks up its own."""
        self._own: str | None = None
        self.checkpoint: str | None = None
        self.folders: dict[str, str | None] = {}

    on_exception = teardown

    def look_up(self, trainer: Trainer, module: Any, ckpt_path: Any) -> None:
        """Claim this fit's folder within the job, and find any checkpoint to resume from.

        It does nothing unless the process runs under SLURM, or under torchrun with restarts.
        """
        if private.is_fast_dev_run(trainer) or self._own:
            return
        root, fit = trainer.default_root_dir, _name_of_fit(module, ckpt_path)
        if SLURMEnvironment.job_id() is not None:
            stem = f"{root}/.slurm/{_slurm_job(trainer)}-{fit}"
        elif _torchrun_restarts():
            stem = f"{root}/.torchrun/{_torchrun_job()}-{fit}"
            _restart_process_group(trainer.strategy)
        else:
            return
        # Where nothing can be written, nothing will have been saved.
        with contextlib.suppress(OSError):
            # A job may make the same fit several times. Each start of it counts them afresh.
            folders = (f"{stem}-{number}" for number in itertools.count(1))
            self._own = own = next(folder for folder in folders if _claim(folder, trainer))
            private.save_for_requeue_in(trainer, own)
            self._read(own, module.settings.total_timesteps)

    def _read(self, own: str, budget: int) -> None:
        """Find the checkpoint and folders that a cluster job was using before it was restarted.

        They are read from the folder `own` into `checkpoint` and `folders`. The later of the
        checkpoint saved for a SLURM requeue and the run's `last.ckpt` is chosen. A fresh launch of
        torchrun does not resume a run that has already reached `budget` steps.
        """
        with fsspec.open(f"{own}/{_RECORD}", "rb") as file:
            record = json.load(file)
        self.checkpoint = next((f"{own}/{name}" for name in names_in(own, _SAVES)[::-1]), None)
        last = record["checkpoints"] and f"{record['checkpoints']}/last.ckpt"
        if position := RunPosition.of(peek_checkpoint(last)):
            if position.run != record["run"]:
                # The folder has passed to another run.
                return
            is_relaunch = _torchrun_restarts() and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            if is_relaunch and position.env_steps >= budget and SLURMEnvironment.job_id() is None:
                return
            saved = RunPosition.of(peek_checkpoint(self.checkpoint))
            if saved is None or saved.env_steps <= position.env_steps:
                self.checkpoint = last
        if self.checkpoint:
            self.folders = record

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Record the run's id and its checkpoint and log folders, for the job's next start."""
        if self._own is None or not trainer.is_global_zero:
            return
        record: dict[str, Any] = dict.fromkeys(["run", "checkpoints", "logs"])
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, RunCheckpoints):
                record |= {"run": saver.run_id, "checkpoints": saver.dirpath}
        if isinstance(trainer.logger, FolderLogger):
            record["logs"] = trainer.logger.log_dir
        url = f"{self._own}/{_RECORD}"
        with replacing(url) if local_path(url) else fsspec.open(url, "wb") as file:
            file.write(json.dumps(record).encode())


def _slurm_job(trainer: Trainer) -> str:
    """Return a name for the SLURM job, which includes the task if the fit has only one process."""
    variables = os.environ
    job = variables["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in variables:
        job = f"{variables['SLURM_ARRAY_JOB_ID']}_{variables['SLURM_ARRAY_TASK_ID']}"
    task = variables.get("SLURM_PROCID", "0") if trainer.world_size == 1 else "all"
    return f"{job}-{task}"


def _torchrun_restarts() -> bool:
    """Return whether torchrun launched this process, and would restart it after a failure."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def _is_on_one_machine() -> bool:
    return os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")


def _restart_process_group(strategy: Strategy) -> None:
    """Start the process group under fresh keys of torchrun's store, after a restart.

    The store still holds the dead ranks' addresses, on which a new rank could hang. This works only
    on one machine, because only there do all ranks know the same number for this attempt.
    """
    if not isinstance(strategy, DDPStrategy) or distributed.is_initialized():
        return
    if _is_on_one_machine() and (attempt := int(os.environ["TORCHELASTIC_RESTART_COUNT"])):
        store, rank, count = next(distributed.rendezvous("env://"))
        usual = distributed.get_default_backend_for_device(strategy.root_device)
        distributed.init_process_group(
            strategy.process_group_backend or usual,
            store=distributed.PrefixStore(f"attempt {attempt}", store),
            rank=rank,
            world_size=count,
        )


def _torchrun_job() -> str:
    """Return a hash that identifies the torchrun job across its restarts.

    On one machine it identifies this launch. Several machines share only their `--rdzv-id`.
    """
    job: object = os.environ.get("TORCHELASTIC_RUN_ID")
    if _is_on_one_machine():
        # torchrun's log folder is new for each launch, and has a subfolder for each attempt.
        job = job, os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
    return hashlib.sha256(repr(job).encode()).hexdigest()[:12]


def _name_of_fit(module: Any, ckpt_path: Any) -> str:
    """Return a hash of the module's class and settings and of `ckpt_path`, to identify a fit."""
    # Use the seed as the user gave it, because a randomly drawn one differs at each start.
    settings = to_plain({**module.hparams, "seed": module.settings.seed})
    source = None if ckpt_path in (None, "hpc") else str(ckpt_path)
    digest = hashlib.sha256(repr((type(module).__name__, settings, source)).encode()).hexdigest()
    return digest[:12]


def _claim(folder: str, trainer: Trainer) -> bool:
    """Try to reserve a folder for one fit of a cluster job, and return whether that worked.

    It creates a marker file, so that two fits in one job do not share the folder. It succeeds once
    for each start of the job and each process, because the processes cannot communicate yet.
    """
    strategy: Any = trainer.strategy
    start = f"{os.environ.get('SLURM_RESTART_COUNT', 0)}-{len(names_in(folder, _SAVES))}"
    if _torchrun_restarts():
        # torchrun counts only the restarts that this machine caused, but each is a new process.
        start = f"{os.getpid()}-{psutil.Process().create_time():.0f}"
    url = f"{folder}/start-{start}-{getattr(strategy, 'node_rank', 0)}-{strategy.local_rank}"
    if (local := local_path(url)) is None:
        if is_new := not exists(url):
            filesystem, path = fsspec.core.url_to_fs(url)
            filesystem.pipe(path, b"")
        return is_new
    Path(local).parent.mkdir(parents=True, exist_ok=True)
    try:
        Path(local).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
