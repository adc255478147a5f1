"""Settings mean the same in a config, in flags, and in a checkpoint with flags over it."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Callback
from lightning.pytorch import callbacks as stock

from ppo_lightning import EvaluationOptions, PPOModule
from ppo_lightning.cli import main
from tests.support.command import CARTPOLE, RUN, SHORT, run, settings_of
from tests.support.envs import Counter
from tests.support.running import differences, fit, read_rows, small
from tests.support.wages import Paid

MADE_WITH = []


def shop(**kwargs):
    MADE_WITH.append(kwargs)
    return Counter(reward=kwargs.get("mean", 1))


SHOP = f"--model.env {__name__}:shop {SHORT}"
KWARGS = "--model.env_options.kwargs"


@pytest.mark.parametrize("command", ["fit", "test"])
def test_one_keyword_over_a_checkpoint_keeps_the_others(command):
    run(f"fit {SHOP} {KWARGS} '{{mean: 40, lead: 3}}' --trainer.max_epochs 1")
    last = "runs/shop_1/checkpoints/last.ckpt"
    run(f"{command} --ckpt_path {last} --allow_import {__name__} {KWARGS}.lead 5")
    assert MADE_WITH[-1] == {"mean": 40, "lead": 5}
    lead = {"fit": 5, "test": 3}[command]
    assert settings_of(Path("runs/shop_1"))["env_options"]["kwargs"] == {"mean": 40, "lead": lead}


class Priced(Paid):
    """Its return spells out its keywords. It can be filmed and shown."""

    def __init__(self, split=0, fee=0, road=None, render_mode=None):
        self.render_mode = render_mode
        super().__init__(100 * split + 10 * fee + sum((road or {}).values()))

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def dearer(**kwargs):
    return Priced(**kwargs | {"fee": 9})


def save_priced(**evaluation):
    options = {"kwargs": {"split": 1, "fee": 1, "road": {"lanes": 1, "cars": 1}}}
    evaluation = {"kwargs": {"split": 2, "road": {"lanes": 2, "cars": 3}}} | evaluation
    small(Priced, env_options=options, evaluation=evaluation).save("priced.ckpt")
    return f"--ckpt_path priced.ckpt --allow_import {__name__}"


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", 215),
        (f"{KWARGS}.split 3", 315),
        (f"{KWARGS}.split 1", 115),
        (f"{KWARGS}.fee 4", 245),
        (f"{KWARGS}.road.lanes 5", 218),
        (f"{KWARGS} '{{split: 3}}'", 305),
        (f"--model.evaluation.kwargs.split 4 {KWARGS}.split 3", 415),
        (f"--model.evaluation.kwargs.fee 4 {KWARGS}.split 3", 345),
        ("--config '{model: {env_options: {kwargs: {split: 3}}}}'", 305),
        ("--config '{model: {evaluation.kwargs.split: 4, env_options.kwargs.split: 3}}'", 415),
        (f"--config '{{model: {{evaluation.kwargs.split: 4}}}}' {KWARGS}.split 3", 315),
        ("--config '{model.env_options.kwargs.fee: 4, test: {model: {seed: 1}}}'", 245),
        ("--config '{model: {env_options.kwargs.fee: 4}, test: {model: {seed: 1}}}'", 245),
    ],
)
def test_the_keywords_that_are_given_now_win_over_those_of_the_evaluation(flags, expected, capsys):
    run(f"test {save_priced()} {flags}")
    assert f"eturn {expected}.00" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["test", "play", "record --output film.gif"])
def test_the_environment_that_is_given_now_wins_over_that_of_the_evaluation(command, capsys):
    line = f"{command} {save_priced(env=dearer)}"
    for flags, expected in {
        "": 295,
        f"--model.env {__name__}:Priced {KWARGS}.split 3": 315,
    }.items():
        run(f"{line} {flags}")
        assert f"eturn {expected}.00" in capsys.readouterr().out


@pytest.mark.parametrize(
    "stored, given, expected",
    [
        ({}, {"env_options": {"kwargs": {"split": 3}}}, 305),
        ({}, {"env_options": {"kwargs": {"fee": 4}}}, 245),
        ({}, {"env": dearer}, 295),
        ({}, {"env": Priced(7)}, 700),
        ({"env": dearer}, {"env": Priced}, 215),
        ({"kwargs": {"split": object()}}, {"env_options": {"kwargs": {"split": 3}}}, 300),
        ({}, {"env": Priced, "evaluation": {"env": dearer}}, 295),
        ({}, {"evaluation": EvaluationOptions(n_episodes=3)}, 215),
    ],
)
def test_what_is_given_to_the_loader_wins_and_the_rest_stays(stored, given, expected):
    save_priced(**stored)
    module = PPOModule.load_from_checkpoint("priced.ckpt", allow_import=[__name__], **given)
    assert module.evaluate().mean_return == expected


def test_a_module_that_is_loaded_to_train_on_keeps_its_evaluation_held_out():
    save_priced()
    given = {"env_options": {"kwargs": {"split": 3}}, "allow_import": [__name__]}
    assert fit(PPOModule.load_from_checkpoint("priced.ckpt", **given)).evaluate().mean_return == 205


def test_a_time_limit_that_is_given_now_wins(capsys):
    small("MountainCar-v0", evaluation={"kwargs": {"max_episode_steps": 5}}).save("car.ckpt")
    run("test --ckpt_path car.ckpt --model.env_options.max_episode_steps 9")
    assert "eturn -9.00" in capsys.readouterr().out


def test_a_resume_on_other_data_keeps_its_evaluation_held_out():
    held_out = "--model.evaluation.every 128 --model.evaluation.kwargs.split 2"
    run(f"fit --model.env {__name__}:Priced {SHORT} {held_out} --trainer.max_epochs 1")
    run(f"fit --ckpt_path runs/Priced_1 --allow_import {__name__} {KWARGS}.split 3")
    rows = read_rows("runs/Priced_1/metrics.csv")
    assert [row["rollout/ep_rew_mean"] for row in rows if "time/fps" in row] == [0, 300]
    assert [row["eval/mean_reward"] for row in rows if "eval/mean_reward" in row] == [200, 200]


def test_seed_everything_wins_over_a_stored_seed(capsys):
    def printed(flags):
        capsys.readouterr()
        run(f"test --ckpt_path {RUN} {flags}")
        return capsys.readouterr().out

    run(f"{CARTPOLE} --model.seed 1")
    assert printed("--seed_everything 2") == printed("--model.seed 2") != printed("")
    run(f"fit --config {RUN}/config.yaml --seed_everything 2")
    run(f"fit --config {RUN}/config.yaml --model.seed 4 --seed_everything 2")
    assert [settings_of(Path(f"runs/CartPole-v1_{k}"))["seed"] for k in (2, 3)] == [2, 4]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("test --trainer.precision 64", "--trainer.precision is for fit"),
        ("record --model.evaluation.n_episodes 5", "give --n_episodes"),
        ("fit --model.preset auto", "preset cannot change"),
        ("fit --model.init_from other.ckpt", "init_from starts a new run"),
        ("fit --model.demonstrations logs.npz", "began without them"),
    ],
)
def test_a_flag_that_would_have_no_effect_on_a_checkpoint_is_refused(line, cause, refusal):
    run(f"{CARTPOLE} --trainer.max_epochs 1")
    assert cause in refusal(f"{line} --ckpt_path {RUN}")


def test_a_warm_start_resumes_with_the_flags_that_began_it():
    small().save("start.ckpt")
    line = f"{CARTPOLE} --model.init_from start.ckpt --model.total_timesteps 384"
    run(f"{line} --trainer.max_epochs 1")
    run(f"{line} --trainer.max_epochs 2 --ckpt_path {RUN}")
    run(f"{line} --ckpt_path {RUN}")
    assert PPOModule.load_from_checkpoint(RUN / "checkpoints/last.ckpt").env_steps == 384


def test_the_printed_config_of_a_resume_has_the_stored_settings(capsys):
    run(f"{CARTPOLE} --model.gamma 0.5 --trainer.precision 64-true")
    capsys.readouterr()
    with pytest.raises(SystemExit):
        run(f"fit --ckpt_path {RUN} --model.n_epochs 3 --print_config")
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["model"] == settings_of(RUN) | {"n_epochs": 3}
    assert config["trainer"]["precision"] == "64-true"


def test_a_resume_keeps_the_config_that_it_replaces():
    run(f"{CARTPOLE} --trainer.max_epochs 1 --trainer.callbacks Timer")
    before = (RUN / "config.yaml").read_text()
    run(f"fit --ckpt_path {RUN}")
    assert "Timer" in before and (RUN / "config.1.yaml").read_text() == before


@pytest.mark.skipif(not hasattr(stock, "WeightAveraging"), reason="it came with Lightning 2.6")
def test_a_run_that_averages_its_weights_does_not_resume_from_the_average(refusal):
    run(f"{CARTPOLE} --trainer.max_epochs 1 --trainer.callbacks WeightAveraging")
    assert "averages its weights" in refusal(f"fit --ckpt_path {RUN}")
    run(f"fit --ckpt_path {RUN} --config {RUN}/config.yaml --trainer.max_epochs 2")
    assert PPOModule.load_from_checkpoint(RUN).env_steps == 256


def test_a_dotted_keyword_is_a_nested_value():
    run(f"fit {SHOP} {KWARGS} '{{config: {{cars: 9}}}}' {KWARGS}.config.lanes 2")
    assert MADE_WITH[-1] == {"config": {"cars": 9, "lanes": 2}}


def test_odd_numbers_mean_what_they_look_like():
    Path("odd.yaml").write_text("model:\n  n_steps: 0100\n  vf_coef: 1.000\n  seed: 089")
    run(f"{CARTPOLE} --config odd.yaml --model.network.log_std_init -1e-1")
    found = settings_of(RUN)
    assert [found[key] for key in ("n_steps", "vf_coef", "seed")] == [100, 1, 89]
    assert found["network"]["log_std_init"] == -0.1


def test_a_trainers_options_may_stand_in_a_file_beside_the_config():
    Path("parts").mkdir()
    Path("parts/trainer.yaml").write_text("max_epochs: 01")
    Path("parts/all.yaml").write_text("trainer: trainer.yaml")
    run(f"{CARTPOLE} --config parts/all.yaml")
    assert PPOModule.load_from_checkpoint(RUN / "checkpoints/last.ckpt").env_steps == 128


_SHARES = st.integers(1, 999).map(lambda n: n / 1000)
_RATES = st.sampled_from([3e-4, 1e-5, 2.5e-3])
_PLAIN = st.one_of(st.booleans(), st.integers(-9, 9), _RATES, st.text("ab01 :é", max_size=4))
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "gamma": _SHARES,
        "batch_size": st.none() | st.integers(8, 200),
        "learning_rate": _RATES | st.lists(_RATES, min_size=2, max_size=3),
        "target_kl": st.none() | _SHARES,
        "update.bootstrap": st.booleans(),
        "normalize.advantages": st.booleans(),
        "env_options.max_episode_steps": st.none() | st.integers(1, 9),
        "env_options.kwargs.mean": st.integers(-9, 9) | _RATES.map(lambda rate: -rate),
        "env_options.kwargs.name": _PLAIN,
        "env_options.kwargs.config.lanes": _PLAIN | st.lists(_PLAIN, max_size=2),
        "env_options.kwargs.config.cars": _PLAIN,
    },
)


def nested(dotted):
    tree = {}
    for name, value in dotted.items():
        *groups, key = name.split(".")
        place = tree
        for group in groups:
            place = place.setdefault(group, {})
        place[key] = value
    return tree


@settings(max_examples=10)
@given(earlier=SETTINGS, later=SETTINGS)
def test_a_config_flags_and_a_checkpoint_with_flags_give_the_same_run(earlier, later):
    def flags(values):
        return [word for name in values for word in (f"--model.{name}", json.dumps(values[name]))]

    def train(name, *args):
        main(["fit", *args, f"--trainer.default_root_dir={folder / name}"])
        return folder / name / "shop_1"

    folder, common = Path(tempfile.mkdtemp(dir=".")), [*SHOP.split(), "--model.seed=0"]
    (config := folder / "all.yaml").write_text(yaml.safe_dump({"model": nested(earlier | later)}))
    by_config = train("config", *common, f"--config={config}")
    by_flags = train("flags", *common, *flags(earlier), *flags(later))
    stop = f"--trainer.callbacks={__name__}.StopAtOnce"
    start = train("start", *common, *flags(earlier), stop) / "checkpoints/last.ckpt"
    resumed = train("resumed", f"--ckpt_path={start}", f"--allow_import={__name__}", *flags(later))

    for other in (by_flags, resumed):
        assert settings_of(other) == settings_of(by_config)
        assert not differences(*(run / "checkpoints/last.ckpt" for run in (other, by_config)))
    assert MADE_WITH[-1] == nested(earlier | later).get("env_options", {}).get("kwargs", {})


class StopAtOnce(Callback):
    """Leaves a checkpoint of a run that has learned nothing yet."""

    def on_train_start(self, trainer, module):
        trainer.should_stop = True
