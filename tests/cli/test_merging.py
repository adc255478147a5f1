"""Settings mean the same in a config, in flags, and in a checkpoint with flags over it."""

import json
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Callback

from ppo_lightning import PPOModule
from ppo_lightning.cli import main
from tests.support.command import CARTPOLE, RUN, SHORT, run, settings_of
from tests.support.envs import Counter
from tests.support.running import differences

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
