"""The module among Lightning's own parts, and what the library relies on in them."""

import io
import re
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from ppo_lightning import PPOError, PPOModule
from tests.support.envs import Counter
from tests.support.running import as_tested, fit, fit_and_save, read_rows, small, trainer, watch


def test_a_bare_trainer_stops_at_the_budget_without_a_warning():
    module = small(Counter(), n_steps=1, n_epochs=1, total_timesteps=1003)
    bare = lightning.Trainer(accelerator="cpu")
    with warnings.catch_warnings(record=True, action="always") as caught:
        bare.fit(module)
    assert [str(warning.message) for warning in caught if "GPU" not in str(warning.message)] == []
    assert module.env_steps == module.trainer.global_step == module.trainer.current_epoch == 1003
    (folder,) = Path("lightning_logs").iterdir()
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["last.ckpt"]
    assert [row["step"] for row in read_rows(folder / "metrics.csv")] == list(range(1, 1004))


@pytest.mark.parametrize(
    ("limit", "rollouts"),
    [({"max_epochs": 2}, 2), ({"max_steps": 3}, 3), ({"max_time": {"seconds": 0}}, 0)],
)
def test_the_trainers_limits_count_rollouts(limit, rollouts, engine):
    assert fit(small(total_timesteps=10**6, engine=engine), **limit).env_steps == 128 * rollouts


def test_no_rollout_is_collected_ahead():
    env, taken = Counter(), []

    class Count(lightning.Callback):
        def on_train_start(self, *_):
            taken.append(env.steps_taken)

        on_train_batch_end = on_train_start

    fit(small(env, total_timesteps=64), Count())
    assert taken == [0, 32, 64] and env.steps_taken == 64


class Chatty(PPOModule):
    def on_train_batch_end(self, *_):
        self.log("mine", float(self.env_steps))


def test_every_row_is_on_one_rising_axis_of_steps(engine):
    def rows(**options):
        module = small(cls=Chatty, total_timesteps=768, engine=engine, evaluation={"every": 256})
        path = fit_and_save(module, ".", logger=(logger := CSVLogger(".")), **options)
        return path, read_rows(Path(logger.log_dir, "metrics.csv"))

    path, before = rows(max_epochs=3)
    both = before + rows(ckpt_path=path)[1]
    assert [row["step"] for row in both] == sorted(row["step"] for row in both)
    assert [row["step"] for row in both if "eval/mean_reward" in row] == [256, 512, 768]
    for key in ("time/total_timesteps", "mine"):
        found = [(row["step"], row[key]) for row in both if key in row]
        assert found == [(steps, steps) for steps in range(128, 769, 128)]


def test_steps_past_float32_stay_exact():
    checkpoint = torch.load(path := fit_and_save(small(), "."))
    checkpoint["ppo_lightning"]["run"]["env_steps"] = 2**24 + 1
    torch.save(checkpoint, path)
    fit(small(total_timesteps=2**24 + 2), ckpt_path=path, logger=(logger := CSVLogger(".")))
    assert read_rows(Path(logger.log_dir, "metrics.csv"))[0]["step"] == 2**24 + 129


def test_explained_variance_survives_a_large_mean():
    module = small(env := Counter(reward=1e3), gamma=0, n_epochs=1, normalize={"rewards": False})
    env.step = lambda _, step=env.step: (
        (outcome := step(0))[0],
        1e3 + outcome[0][0] / 10,
        *outcome[2:],
    )
    last = module.critic.body[-1]
    last.weight.data.zero_()
    # A constant explains none of the variance, however near the mean it is.
    last.bias.data.fill_(1e3)
    assert watch(module).metrics[0]["train/explained_variance"] == pytest.approx(0, abs=1e-6)


def test_stock_callbacks_work():
    saver = ModelCheckpoint("mine", "{step}", every_n_epochs=2, save_top_k=-1)
    module = small(total_timesteps=512, learning_rate=[4e-3, 0])
    fit_and_save(module, ".", saver, monitor := LearningRateMonitor("epoch"), logger=CSVLogger("."))
    assert {path.stem for path in Path("mine").iterdir()} == {"step=2", "step=4", "last"}
    assert [pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])] * 2 == list(monitor.lrs.values())


@pytest.mark.parametrize(
    ("option", "instead"),
    [("gradient_clip_val", "max_grad_norm"), ("accumulate_grad_batches", "batch_size")],
)
def test_trainer_options_that_cannot_apply_name_the_setting(option, instead):
    with pytest.raises(PPOError, match=instead):
        fit(small(), **{option: 2})


def test_a_stock_lightning_cli_trains_the_module(monkeypatch):
    args = "fit --model.env CartPole-v1 --model.total_timesteps 10 --model.network.activation relu"
    monkeypatch.setattr(sys, "argv", ["train.py", *args.split()])
    module = LightningCLI(PPOModule, trainer_defaults={"accelerator": "cpu"}).model
    assert (module.env_steps, module.settings.network.activation) == (1024, "relu")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_one_bar_covers_the_budget(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    fit(small(Counter, total_timesteps=384), enable_progress_bar=True)
    (line,) = screen.getvalue().rstrip("\n").split("\n")
    pattern = r"100%\|.*\| 384/384 steps, return 5, [\d,]+ steps/s, 00:00 left *"
    assert re.fullmatch(pattern, line.split("\r")[-1])


def test_plain_lines_where_there_is_no_terminal(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    fit(small(Counter, total_timesteps=384), enable_progress_bar=True)
    output = capsys.readouterr().out
    assert re.fullmatch(
        r"384/384 steps, return 5, [\d,]+ steps/s, 00:00 left", output.split("\n")[-2]
    )
    assert output.startswith("128/384 steps, return 5\n")
    assert "\r" not in output and "\x1b" not in output


def test_a_used_trainer_does_not_overwrite_its_run():
    before = (path := fit_and_save(first := small(), ".")).read_bytes()
    with pytest.raises(PPOError, match="new Trainer for each run"):
        first.trainer.fit(small(seed=1))
    assert path.read_bytes() == before


def test_monitoring_evaluations_that_are_off_is_an_error():
    with pytest.raises(RuntimeError, match="eval/mean_reward` which is not available"):
        fit(small(), EarlyStopping("eval/mean_reward"))


@pytest.mark.parametrize(
    ("name", "value"), [("gamma", 0.5), ("learning_rate", [1e-3, 0]), ("max_grad_norm", None)]
)
def test_assigning_a_setting_is_refused(name, value):
    module = small()
    setattr(module, name, getattr(module.settings, name))
    with pytest.raises(PPOError, match=f"Nothing reads module.{name}. Pass {name} when"):
        setattr(module, name, value)
    with pytest.raises(PPOError, match="Settings are fixed"):
        module.settings = module.settings.changed({name: value})


def test_an_attribute_of_the_users_may_have_a_settings_name():
    module = small()
    assert not hasattr(module, "engine")
    module.engine, module.ent_coef = {"own": 1}, torch.nn.Parameter(torch.ones(()))
    assert module.engine == {"own": 1} and module.ent_coef is module.get_parameter("ent_coef")


@pytest.mark.parametrize("use", [fit, lambda module: module.predict([0, 0, 0, 0])])
def test_an_assigned_actor_is_refused_before_it_could_be_ignored(use):
    (module := small()).actor = torch.nn.Linear(4, 2)
    with pytest.raises(PPOError, match="Give your own actor as"):
        use(module)


class Offset(PPOModule):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.offset = torch.nn.Parameter(torch.zeros(()))

    def value_loss(self, value, target, old_value):
        return super().value_loss(value + self.offset, target, old_value)


def test_a_subclasses_parameter_is_trained_and_not_dropped():
    path = fit_and_save(small(cls=Offset), ".")
    assert Offset.load_from_checkpoint(path).offset > 0
    with pytest.raises(PPOError, match="also holds offset.*Offset"):
        PPOModule.load_from_checkpoint(path)


def test_log_every_n_steps_counts_rollouts_and_keeps_the_last():
    module = small(cls=Chatty, total_timesteps=128 * 7)
    fit(module, logger=(logger := CSVLogger(".")), log_every_n_steps=3)
    rows = read_rows(Path(logger.log_dir, "metrics.csv"))
    for key in ("train/loss", "mine"):
        assert [row["step"] / 128 for row in rows if key in row] == [3, 6, 7]
    assert module.trainer.log_every_n_steps == 3


@pytest.mark.skipif(not hasattr(ModelCheckpoint(), "save_on_exception"), reason="it is too old")
def test_a_saver_with_any_option_of_the_users_is_kept(caplog):
    class Fail(lightning.Callback):
        def on_train_batch_end(self, *_):
            raise KeyError

    with pytest.raises(KeyError):
        fit_and_save(small(), ".", Fail(), ModelCheckpoint(save_on_exception=True, verbose=True))
    assert PPOModule.load_from_checkpoint("checkpoints/epoch=0-step=1.ckpt").env_steps == 128
    assert "KeyError was raised" in caplog.text


def test_a_run_does_not_pass_its_budget_for_min_epochs():
    with pytest.warns(UserWarning, match="after 2 rollouts.*min_epochs or min_steps, 5"):
        assert fit(small(total_timesteps=256), min_epochs=5).env_steps == 256


def test_a_bar_that_is_turned_off_prints_nothing(capsys):
    fit(small(), TQDMProgressBar(refresh_rate=0), enable_progress_bar=True)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_bare_test_after_a_fit_without_evaluation_scores_the_weights(checkpointing):
    module = fit(small(), enable_checkpointing=checkpointing)
    (row,) = module.trainer.test(verbose=False)
    assert row["eval/mean_reward"] == pytest.approx(as_tested(module).mean_return)


def test_data_of_the_users_is_refused():
    with pytest.raises(PPOError, match="collects its own data"):
        trainer().fit(small(), [1, 2])
