import contextlib
import dataclasses
import importlib.metadata
import inspect
import io
import re
import resource
from pathlib import Path

import imageio.v2 as imageio
import onnxruntime
import psutil
import pytest
import torch
import yaml
from lightning import Trainer
from lightning.fabric.loggers import tensorboard
from lightning.pytorch.accelerators import CUDAAccelerator

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.cli import main
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.rules import fields_of
from tests.support.command import CARTPOLE, LAST, RUN, SHORT, run, settings_of
from tests.support.envs import Tamper, cartpole, crash
from tests.support.processes import in_new_process, output_of, python
from tests.support.running import ROOT, as_tested, differences, fit, fit_and_save, read_rows, small


def test_each_run_gets_a_folder_whose_config_repeats_it():
    run(f"{CARTPOLE} --model.evaluation.every 128")
    run(f"fit --config {RUN}/config.yaml")
    files = {str(path.relative_to(RUN)) for path in RUN.rglob("*.*")}
    assert files == {"config.yaml", "metrics.jsonl", "metrics.csv"} | {
        f"checkpoints/{name}.ckpt" for name in ("last", "best")
    }
    assert not differences(LAST, "runs/CartPole-v1_2/checkpoints/last.ckpt")


@pytest.mark.parametrize(
    "config",
    [p for p in sorted(ROOT.glob("configs/*.yaml")) if "model" in yaml.safe_load(p.read_text())],
    ids=lambda path: path.stem,
)
def test_every_config_trains_a_rollout(config):
    is_open = "env" not in yaml.safe_load(config.read_text())["model"]
    env = "--model.env Pendulum-v1 --model.batch_size 64" * is_open
    run(f"fit --config {config} {env} --trainer.max_epochs 1 --model.evaluation.every null")
    (folder,) = Path("runs").iterdir()
    (row,) = read_rows(folder / "metrics.csv")
    assert row["train/approx_kl"] > 0
    name = settings_of(folder)["env"].partition(":")[0].rpartition(".")[2]
    assert folder.name.removesuffix("_1") == name.replace("/", "_")


def test_the_installed_command_is_main():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="ppo-lightning")
    assert script.load() is main


def test_help_explains_every_setting(capsys):
    with pytest.raises(SystemExit):
        run("fit --help")
    text = "".join(capsys.readouterr().out.split())
    for flag, field in fields_of(Settings, "--model."):
        assert flag in text and "".join(field.metadata["help"].split()) in text


def test_help_and_a_refused_setting_need_no_pytorch():
    script = """
import contextlib, sys
from ppo_lightning.cli import main
for line in ("--help", "fit --help", "tune -h", "fit --trainer.max_epochs 1 --model.gamma 2"):
    with contextlib.suppress(SystemExit):
        main(line.split())
print("torch" in sys.modules)
"""
    assert output_of(python("-c", script)).endswith("False\n")


def test_the_printed_config_trains(capsys):
    with pytest.raises(SystemExit):
        run(f"{CARTPOLE} --print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    run("fit --config printed.yaml")
    assert PPOModule.load_from_checkpoint(LAST).env_steps == 256


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.env CartPol-v1", "env 'CartPol-v1'.*CartPole"),
        ("--model.gamma 2", "gamma must be a number from 0 to 1, not 2"),
        ("--model.learning_rate .nan", "learning_rate must be a number.*not nan"),
        ("--model.learning_rate [1,-2,3]", r"learning_rate must be.*\[start, end\]"),
        ("--model.n_steps 1.5", "n_steps must be a whole number"),
        ("--model.n_epochs true", "n_epochs must be a whole number"),
        ("--model.gama 0.9", "no setting model.gama. Did you mean model.gamma"),
        ("--model.network.memory rnn", "network.memory must be one of lstm, gru"),
        ("--model.n_envs 1e6 --model.n_steps 1e6", r"needs at least [\d,.]+ GiB.*n_envs.*n_steps"),
        ("--model.network.hidden_sizes [1e6,1e6]", "hidden_sizes.*GiB"),
        ("--trainer.max_epochs soon", "max_epochs"),
        ("--ckpt_path nowhere.ckpt", "Cannot read the checkpoint nowhere.ckpt"),
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--ckpt_path .", "is a folder, and holds no best.ckpt"),
        ("--gamma 0.9", "its flag is --model.gamma"),
        ("--trainer.default_root_dir /dev/null", "Cannot make a run's folder"),
        ("--trainer.accelerator CPU", "accelerator.*CPU"),
        ("--trainer.strategy dpp", "strategy.*dpp"),
        ("--model.network.memory lstm --model.network.memory_size 1e5", "memory_size 100,000.*GiB"),
        ("--model.env_options.frame_stack 1e9", "GiB.*frame_stack of 1,000,000,000"),
        ("--model.env_options.info_keys [ep_rew_mean]", "rollout/ep_rew_mean is a metric already"),
        ("--model.total_timesteps 100.000", "is 100.000 meant as 100 or as 100000"),
        ("--model.gamma", "--model.gamma needs a value"),
    ],
)
def test_a_bad_flag_gets_one_message_and_no_folder(flags, message, refusal):
    assert re.search(message, refusal(f"{CARTPOLE} {flags}"), re.DOTALL)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: {env: CartPole-v1, network: {hiden_sizes: [3]}}", "Did you mean.*hidden_sizes"),
        (b"model:\n  env: CartPole-v1\n  gamma: 0,99", "gamma must be.*'0,99'"),
        (b"model:\n  env: CartPole-v1\n  total_timesteps: 1,000", "total_timesteps must be"),
        (b"model:\n\tenv: CartPole-v1", "line 2"),
        ("model: {env: CartPole-v1}".encode("utf-16"), "save it as UTF-8"),
        (b"trainer: {max_epochs: 1}", "Name an environment"),
        (b"env: CartPole-v1", "env belongs under `model:`"),
        (b"", "is empty"),
        (b"subcommand: test", "fit has no option 'subcommand', which bad.yaml holds"),
        (b"weights_only: maybe", "weights_only in bad.yaml: it must be true or false"),
        (b"model: [", "bad.yaml cannot be read as YAML"),
        (b"model:\n  env: CartPole-v1\nmodel:\n  seed: 1", "bad.yaml.*'model'.*lines 1 and 3"),
        (b"model:\n  env: CartPole-v1\n  total_timesteps: 100.000", "total_timesteps.*ambiguous"),
        (b"model: {env: CartPole-v1}\ntrainer: {max_epochs: 1.000}", "max_epochs.*ambiguous"),
        (b"model: {env: CartPole-v1}\ntrainer:", "`trainer:` section of bad.yaml is empty"),
        (b"model: {env: CartPole-v1}\ntrainer:\n  default_root_dir:", "default_root_dir is empty"),
    ],
)
def test_a_bad_config_gets_one_message(content, message, refusal):
    Path("bad.yaml").write_bytes(content)
    assert re.search(message, refusal("fit --config bad.yaml"), re.DOTALL)


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1.0E+6", "'1000000'"])
def test_a_config_works_as_typed(steps):
    lines = ["model:", "  env: CartPole-v1", f"  total_timesteps: {steps}", "  target_kl: None"]
    lines += ["  learning_rate: [3e-4, 0]", "trainer:", "  max_epochs: 1"]
    Path("typed.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    run("fit --config typed.yaml")
    found = [settings_of(RUN)[key] for key in ("total_timesteps", "learning_rate", "target_kl")]
    assert found == [1_000_000, [0.0003, 0], None]


def test_a_rollout_too_large_is_refused_before_any_environment_is_made():
    with pytest.raises(ValueError, match="GiB"):
        PPOModule(pytest.fail, n_envs=10**6, n_steps=10**6)


def test_a_checkpoint_alone_resumes_and_flags_beat_it(refusal):
    run(f"{CARTPOLE} --model.gamma 0.9 --model.network.hidden_sizes [8] --trainer.max_epochs 1")
    run(f"fit --ckpt_path {LAST} --model.learning_rate 0.005 --model.network.sequence_length 3")
    rows, settings = read_rows(RUN / "metrics.csv"), settings_of(RUN)
    assert [(r["step"], r["train/learning_rate"]) for r in rows] == [(128, 3e-4), (256, 0.005)]
    assert (settings["gamma"], settings["network"]["hidden_sizes"]) == (0.9, [8])
    for flag in ("seed 1", "network.hidden_sizes [9]", "network.log_std_init 0"):
        assert "cannot change" in refusal(f"fit --ckpt_path {LAST} --model.{flag}")


def test_a_moved_run_continues_where_it_is_now():
    run(f"{CARTPOLE} --trainer.max_epochs 1")
    RUN.rename("moved")
    moved = "--config moved/config.yaml --ckpt_path moved/checkpoints/last.ckpt"
    run(f"fit {moved} --trainer.max_epochs 2")
    assert [row["step"] for row in read_rows("moved/metrics.csv")] == [128, 256]
    run(f"export {moved} --output policy.pt2")


def test_a_subclasses_run_is_not_silently_resumed_as_plain_ppo(refusal):
    path = fit_and_save(small(cls=type("Mine", (PPOModule,), {})), ".")
    assert "Resume in Python: trainer.fit(Mine(" in refusal(f"fit --ckpt_path {path}")
    with pytest.raises(PPOError, match="Mine has trained this run so far.*init_from"):
        fit(PPOModule.load_from_checkpoint(path, total_timesteps=256))
    heir = type("Heir", (type("Mine", (PPOModule,), {}),), {})
    assert fit(small(cls=heir, total_timesteps=256), ckpt_path=path).env_steps == 256


def test_the_trainer_section_may_be_a_flags_file():
    Path("trainer.yaml").write_text("max_epochs: 1")
    run(f"{CARTPOLE} --trainer trainer.yaml")
    assert PPOModule.load_from_checkpoint(LAST).env_steps == 128


def test_a_fast_dev_run_writes_nothing():
    run(f"{CARTPOLE} --trainer.fast_dev_run true")
    assert list(Path().iterdir()) == []


def test_a_log_interval_of_fifty_is_obeyed():
    run(f"{CARTPOLE} --trainer.log_every_n_steps 50")
    assert [row["step"] for row in read_rows(RUN / "metrics.csv")] == [256]


def test_an_output_that_cannot_be_written_is_named(refusal):
    run(CARTPOLE)
    assert "Cannot write" in refusal(f"record --ckpt_path {LAST} --output {LAST}/a.gif")
    assert "--ckpt_path" in refusal("record")


def fragile():
    return Tamper(cartpole(), 40, crash)


def test_the_printed_command_resumes(caplog):
    with pytest.raises(OSError, match="fell over"):
        run(f"fit --model.env {__name__}:fragile {SHORT} --trainer.default_root_dir 'my runs; a'")
    line = caplog.messages[-1].partition("To resume: ppo-lightning ")[2]
    run(f"{line} --model.env_options.replay_limit 0")
    assert [r["step"] for r in read_rows("my runs; a/fragile_1/metrics.csv")] == [128, 256]


def test_a_refusal_to_import_prints_the_command_that_works(refusal, capsys):
    run(f"fit --model.env tests.support.envs:cartpole {SHORT}")
    message = refusal("test --ckpt_path runs/cartpole_1/checkpoints/last.ckpt")
    assert message.endswith("--allow_import tests.support.envs\n")
    run(message.partition("ppo-lightning ")[2])
    assert "Mean return" in capsys.readouterr().out


def test_networks_and_wrappers_come_from_yaml():
    network = {
        "actor": {
            "class_path": "torch.nn.Linear",
            "init_args": {"in_features": 10, "out_features": 7},
        }
    }
    options = {"wrappers": ["gymnasium.wrappers.TimeAwareObservation"], "frame_stack": 2}
    network["encoder"] = "torch.nn.Flatten"
    Path("mine.yaml").write_text(
        yaml.safe_dump({"model": {"network": network, "env_options": options}})
    )
    run(f"{CARTPOLE} --config mine.yaml")
    module = PPOModule.load_from_checkpoint(LAST, allow_import=["torch.nn"])
    assert module.actor.body[0].weight.shape == (7, 10)


def test_test_prints_the_mean_and_its_interval(capsys):
    run(CARTPOLE)
    run(f"test --ckpt_path {LAST} --model.evaluation.n_episodes 7 --model.seed 3")
    result = as_tested(PPOModule.load_from_checkpoint(LAST, seed=3), 7)
    low, high = result.confidence_interval
    line = capsys.readouterr().out.splitlines()[-1]
    assert (
        f"{result.mean_return:.2f} over 7 episodes" in line and f"{low:.2f} to {high:.2f}" in line
    )


def test_export_writes_one_file():
    run(CARTPOLE)
    run(f"export --ckpt_path {LAST} --output out/policy.onnx")
    (path,) = Path("out").iterdir()
    assert [i.name for i in onnxruntime.InferenceSession(path).get_inputs()] == ["observation"]


@pytest.mark.parametrize(("env", "name"), [("Pendulum-v1", "a b;.gif"), ("Hopper-v5", "-a b;.mp4")])
def test_record_needs_no_screen(env, name, monkeypatch):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    # A GIF merges equal frames, so the seed gives a start from which the pendulum keeps moving.
    run(f"fit --model.env {env} {SHORT} --model.env_options.max_episode_steps 6 --model.seed 0")
    in_new_process(run, f"record --ckpt_path runs/{env}_1/checkpoints/last.ckpt '--output={name}'")
    frames = imageio.mimread(Path(name).resolve())
    assert len(frames) == 7 and frames[0].std() > 5 and (frames[0] != frames[-1]).any()


def test_a_small_mlp_stays_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", lambda *_: True)
    run(CARTPOLE)
    assert torch.load(LAST)["global_step"] == 2


def test_python_and_the_command_have_the_same_settings():
    parameters = inspect.signature(PPOModule).parameters
    assert list(parameters) == ["env", *(field.name for field in dataclasses.fields(Settings))]


class Bonus(PPOModule):
    """Has arguments and a layer of its own, and fixes one of the settings."""

    def __init__(self, env, bonus: float, label: str = "", levels=None, **settings):
        super().__init__(env, normalize={"advantages": False}, **settings)
        self.bonus = bonus
        with self.seeded():
            self.judge = torch.nn.Linear(4, 1)

    def rewards(self, rollout):
        return rollout.rewards + self.bonus * self.judge(rollout.inputs)[:, 0]


BONUS = f"--module {__name__}.Bonus"


def test_a_subclass_runs_from_every_command_and_resumes_exactly(capsys, refusal):
    own = "--model.bonus 1e-1 --model.label 007 --model.levels.a [1,2] --model.seed 0"
    run(f"{CARTPOLE} {BONUS} {own} --trainer.max_epochs 1")
    stored = settings_of(RUN)
    assert [stored[key] for key in ("bonus", "label", "levels")] == [0.1, "007", {"a": [1, 2]}]
    assert f"--allow_import {__name__}" in refusal(f"fit --ckpt_path {LAST}")
    run(f"fit --ckpt_path {LAST} --allow_import {__name__}")
    run(f"fit --config {RUN}/config.yaml --trainer.max_epochs null")
    direct = small(cls=Bonus, bonus=0.1, total_timesteps=256, n_epochs=1, batch_size=64)
    assert not differences(LAST, fit_and_save(direct, "python"))
    assert not differences(LAST, "runs/CartPole-v1_2/checkpoints/last.ckpt")

    assert f"--allow_import {__name__}" in refusal(f"test --ckpt_path {LAST}")
    run(f"test {BONUS} --ckpt_path {LAST}")
    assert f"Mean return {as_tested(direct).mean_return:.2f}" in capsys.readouterr().out
    run(f"export --config {RUN}/config.yaml --ckpt_path {LAST} --output a.pt2")
    run(f"record {BONUS} --ckpt_path {LAST} --output a.gif")
    assert Path("a.pt2").exists() and len(imageio.mimread("a.gif")) > 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (BONUS, "Bonus needs a value for 'bonus'"),
        (f"{BONUS} --model.bonus much", "bonus must be a finite number, not 'much'"),
        (f"{BONUS} --model.bonsu 1", "Did you mean model.bonus"),
        (f"{BONUS} --model.bonus 1 --model.normalize.rewards false", "Bonus sets normalize itself"),
        ("--module nowhere.Mine", "cannot import nowhere.Mine"),
        ("--module torch.nn.Linear", "must name a subclass of PPOModule"),
    ],
)
def test_a_subclass_that_cannot_be_made_gets_one_message(flags, message, refusal):
    assert message in refusal(f"{CARTPOLE} {flags}")


def test_help_lists_a_subclasses_arguments(capsys):
    with pytest.raises(SystemExit):
        run(f"fit {BONUS} --help")
    assert "--model.bonus" in capsys.readouterr().out


def test_a_config_may_have_a_section_for_the_command():
    settings = {"env": "CartPole-v1", "total_timesteps": 1, "network.hidden_sizes": [3]}
    Path("all.yaml").write_text(yaml.safe_dump({"fit": {"model": settings}}))
    for line in ("--config all.yaml fit", "--config all.yaml"):
        run(line)
    assert [settings_of(run)["network"]["hidden_sizes"] for run in Path("runs").iterdir()] == [
        [3]
    ] * 2


def test_a_run_resumes_after_its_config_was_trimmed():
    run(f"{CARTPOLE} --trainer.max_epochs 1")
    (RUN / "config.yaml").write_text(yaml.safe_dump({"model": settings_of(RUN)}))
    run(f"fit --config {RUN}/config.yaml --ckpt_path {LAST}")
    assert [row["step"] for row in read_rows(RUN / "metrics.csv")] == [128, 256]


@pytest.mark.parametrize("key", ["hyper_parameters", "optimizer_states"])
def test_a_checkpoint_that_lacks_a_part_is_told_which(key, refusal):
    run(f"{CARTPOLE} --trainer.max_epochs 1")
    torch.save({name: part for name, part in torch.load(LAST).items() if name != key}, LAST)
    assert re.search(f"has no '?{key}", refusal(f"fit --ckpt_path {LAST}"))


def within_a_limit(line):
    room = psutil.Process().memory_info().vms + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    with contextlib.redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit) as stop:
        run(line)
    return stop.value.code, errors.getvalue()


def test_a_network_past_the_processs_own_limit_is_refused():
    line = f"{CARTPOLE} --model.network.hidden_sizes [8000,8000]"
    code, message = in_new_process(within_a_limit, line)
    assert code == 2 and re.search(r"hidden_sizes.*this process may have (0.9|1.0) GiB", message)


@pytest.mark.parametrize(
    "how", ["--trainer.logger CSVLogger", "--config '{trainer: {logger: [CSVLogger]}}'"]
)
def test_a_logger_without_a_folder_writes_in_the_runs(how):
    run(f"{CARTPOLE} {how}")
    run(f"fit --config {RUN}/config.yaml")
    for folder in (RUN, RUN.with_name("CartPole-v1_2")):
        assert len(read_rows(folder / "lightning_logs/version_0/metrics.csv")) == 2


def test_tensorboard_gets_the_runs_folder_too(monkeypatch):
    folders = []
    monkeypatch.setattr(tensorboard, "_TENSORBOARD_AVAILABLE", True)
    monkeypatch.setattr(
        Trainer, "fit", lambda self, *_, **__: folders.append(self.loggers[1].save_dir)
    )
    run(f"{CARTPOLE} --trainer.logger TensorBoardLogger")
    assert folders == [str(RUN)]
