"""Real offline runs, each in a process of its own, read back from their files."""

import os
from inspect import signature
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import wandb
import yaml
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from wandb import wandb_agent

from ppo_lightning.cli import main
from tests.support.processes import in_new_process
from tests.support.running import ROOT, fit, fit_and_save, read_rows, small, trainer
from tests.support.wandb_file import offline_runs

FOLDER = Path("runs/CartPole-v1_1")


def command(*args):
    main(["fit", *args])
    still_open = wandb.run is not None
    wandb.teardown()
    return still_open


def test_the_command_logs_to_one_run_across_a_resume():
    configs = [f"--config={ROOT}/configs/{name}.yaml" for name in ("cartpole", "wandb")]
    settings = ["--model.total_timesteps=6000", "--model.n_envs=4", "--model.n_steps=512"]
    settings += ["--model.gamma=0.9", "--model.evaluation.every=2000", "--trainer.max_epochs=1"]
    assert not in_new_process(command, *configs, *settings)
    assert not in_new_process(command, f"--ckpt_path={FOLDER}/checkpoints/last.ckpt")

    first, second = offline_runs()
    assert first.id == second.id
    rows = read_rows(FOLDER / "metrics.csv")
    for key in {key for row in rows for key in row} - {"step"}:
        expected = [(row["step"], pytest.approx(row[key])) for row in rows if key in row]
        assert first.series(key) + second.series(key) == expected
        assert [step for step, _ in expected] == [2048, 4096, 6144]
    assert first.config["gamma"] == 0.9 and first.config["network"]["hidden_sizes"] == [64, 64]
    assert first.config["trainer"]["max_epochs"] == 1
    assert [step for step, _ in second.series("eval/video.videos")] == [4096, 6144]
    assert min(video.stat().st_size for video in second.folder.glob("**/*.mp4")) > 1000
    (artifact,) = second.of_kind("artifact")
    assert [entry.path for entry in artifact.manifest.contents] == ["best.ckpt"]
    assert [record.exit_code for record in second.of_kind("exit")] == [0]


def two_fits_and_a_resume():
    path = fit_and_save(small(), ".", logger=WandbLogger())
    fit_and_save(small(), ".", logger=WandbLogger())
    fit_and_save(
        small(total_timesteps=256), "later", logger=WandbLogger(save_dir="later"), ckpt_path=path
    )
    wandb.teardown()


def test_a_logger_in_python_gets_its_own_run_unless_it_resumes():
    in_new_process(two_fits_and_a_resume)
    first, other, resumed = offline_runs()
    assert first.id == resumed.id != other.id
    assert resumed.series("time/total_timesteps") == [(256, 256)]
    assert first.config["env"] == "CartPole-v1"


def test_the_command_that_a_sweep_agent_builds_trains(monkeypatch):
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    drawn = {
        name: rule.get("values", [rule.get("min")])[0] for name, rule in sweep["parameters"].items()
    }
    drawn["model.total_timesteps"] = 100
    built = []
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setattr(wandb_agent, "AgentProcess", lambda **job: built.append(job) or Mock())
    agent = Mock(
        _sweep_command=sweep["command"], _function=None, _in_jupyter=False, _run_processes={}
    )
    arguments = {name: {"value": value} for name, value in drawn.items()}
    order = {"run_id": "trial", "program": sweep["program"], "args": arguments}
    wandb_agent.Agent._command_run(agent, order)

    (job,) = built
    assert job["command"][:3] == ["/usr/bin/env", "ppo-lightning", "fit"]
    Path("configs").symlink_to(ROOT / "configs")
    in_new_process(command, *job["command"][3:])
    (run,) = offline_runs()
    assert run.id == "trial" and len(run.series(sweep["metric"]["name"])) == 1
    assert run.config["learning_rate"] == drawn["model.learning_rate"]
    assert run.config["ent_coef"] == drawn["model.ent_coef"] == 1e-5
    assert run.config["network"]["log_std_init"] == drawn["model.network.log_std_init"]


def with_log_model():
    fit_and_save(small(), ".", logger=WandbLogger(log_model=True))
    wandb.teardown()


def test_log_model_gives_an_artifact():
    in_new_process(with_log_model)
    (run,) = offline_runs()
    (artifact,) = run.of_kind("artifact")
    assert [entry.path for entry in artifact.manifest.contents] == ["model.ckpt"]


def resume_in_other_ways():
    saver = ModelCheckpoint("early", "{step}", every_n_epochs=1, save_top_k=-1)
    fit_and_save(small(total_timesteps=256), ".", saver, logger=WandbLogger(project="old"))
    last = "early/last.ckpt"
    early = Path("early/step=1.ckpt").rename("moved.ckpt")
    fit(small(total_timesteps=384), logger=WandbLogger(project="new"), ckpt_path=last)
    fit(small(total_timesteps=384), logger=WandbLogger(), ckpt_path=early)
    wandb.teardown()


def test_another_project_or_an_earlier_checkpoint_gets_a_new_run():
    in_new_process(resume_in_other_ways)
    runs = offline_runs()
    assert [run.of_kind("run")[0].project for run in runs] == ["old", "new", "old"]
    assert len({run.id for run in runs}) == 3


def mode_of_a_resume():
    configs = [f"--config={ROOT}/configs/{name}.yaml" for name in ("cartpole", "wandb")]
    command(*configs, "--trainer.max_epochs=1")

    def refuse(**arguments):
        # Nothing is started, so that no mistake here can reach for a server.
        raise LookupError(arguments.get("mode"))

    wandb.init = refuse
    del os.environ["WANDB_MODE"]
    with pytest.raises(LookupError) as asked:
        main(["fit", f"--ckpt_path={FOLDER}/checkpoints/last.ckpt"])
    return asked.value.args


def test_an_offline_run_resumes_offline():
    assert in_new_process(mode_of_a_resume) == ("offline",)


class KeepsAnArray(Callback):
    def state_dict(self):
        return {"seen": np.arange(3)}


def resume_with_objects():
    path = fit_and_save(small(), ".", KeepsAnArray(), logger=WandbLogger())
    resuming = trainer(KeepsAnArray(), logger=WandbLogger())
    resuming.fit(small(total_timesteps=256), ckpt_path=path, weights_only=False)
    wandb.teardown()


@pytest.mark.skipif("weights_only" not in signature(Trainer.fit).parameters, reason="too old")
def test_a_checkpoint_with_objects_goes_on_with_its_run():
    in_new_process(resume_with_objects)
    first, resumed = offline_runs()
    assert first.id == resumed.id and resumed.series("time/total_timesteps") == [(256, 256)]
