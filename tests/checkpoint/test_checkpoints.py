import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.utils._pytree import tree_map

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.checkpoint.file import peek_checkpoint
from ppo_lightning.multiagent.players import BatchedPlayer
from tests.support.envs import Bandit
from tests.support.processes import in_new_process
from tests.support.running import SMALL, differences, fit, fit_and_save, save, small, trainer

FORMATS = Path(__file__).parent / "formats"
# Their episodes were played under NumPy 2. Under NumPy 1, Pendulum rounds differently.
REPLAYS = np.lib.NumpyVersion(np.__version__) >= "2.0.0"


def far_from_zero():
    return Bandit(Box(999, 1001, (3,)))


def act_without_the_environment(path, observations):
    sys.modules["tests.support.envs"] = sys.modules[__name__] = None
    return PPOModule.load_from_checkpoint(path).predict(observations)[0]


def test_one_file_is_enough_to_predict(engine):
    path = fit_and_save(module := small(far_from_zero, engine=engine), ".")
    observations = np.random.default_rng(0).uniform(999, 1001, (5, 3))
    expected, _ = module.predict(observations)
    assert len(np.unique(expected)) == 5
    assert np.array_equal(in_new_process(act_without_the_environment, path, observations), expected)


def test_any_settings_load_with_weights_only():
    settings = {"gamma": np.float64(0.9), "n_steps": np.int64(8), "learning_rate": (1e-3, 0)}
    options = {"kwargs": {"folder": Path("a"), "table": np.eye(2)}, "wrappers": [lambda env: env]}
    path = fit_and_save(small(lambda folder, table: Bandit(), env_options=options, **settings), ".")
    assert torch.load(path, weights_only=True)["ppo_lightning"]["format_version"] == 5
    assert PPOModule.load_from_checkpoint(path).settings.gamma == 0.9


class Weighted(PPOModule):
    def __init__(self, env, weight=1.0, **settings):
        super().__init__(env, **settings)
        self.weight = weight


def test_a_subclass_keeps_its_own_arguments():
    path = save(fit(small(cls=Weighted, weight=3.0)))
    assert Weighted.load_from_checkpoint(path).weight == 3
    assert PPOModule.load_from_checkpoint(path).env_steps == 128


class Myopic(PPOModule):
    def __init__(self, env, n_epochs=1, **settings):
        super().__init__(env, gamma=0.5, n_epochs=n_epochs, **settings)


class OnePole(Myopic):
    def __init__(self, **settings):
        Myopic.__init__(self, "CartPole-v1", **settings)


MYOPIC = {"gamma": 0.5}


class FromAConstant(PPOModule):
    def __init__(self, *args, **settings):
        super().__init__(*args, **MYOPIC, **settings)


class WithDefaults(PPOModule):
    def __init__(self, env, **settings):
        super().__init__(env, **MYOPIC | {"n_epochs": 5} | settings)


class Computed(PPOModule):
    def __init__(self, env, **settings):
        fixed = {name.lower(): 0.5 for name in ("GAMMA", "GAE_LAMBDA")}
        super().__init__(env, **fixed, **settings)


class Faulty(OnePole):
    def __init__(self, **settings):
        dict(gamma=1, **MYOPIC)


def test_a_subclass_keeps_a_type_error_of_its_own():
    with pytest.raises(TypeError, match="dict.* multiple values"):
        Faulty.load_from_checkpoint(save(fit(small(engine="torch"))))


@pytest.mark.parametrize("cls", [Myopic, OnePole, FromAConstant, WithDefaults, Computed])
def test_a_subclass_that_sets_a_setting_itself_loads_and_resumes(cls):
    env = {} if cls is OnePole else {"env": "CartPole-v1"}
    path = save(fit(cls(**env, **SMALL)))
    module = fit(cls.load_from_checkpoint(path, total_timesteps=256), ckpt_path=path)
    assert (module.settings.gamma, module.settings.n_epochs, module.env_steps) == (0.5, 2, 256)
    if cls is not WithDefaults:
        with pytest.raises(PPOError, match="sets gamma itself"):
            cls.load_from_checkpoint(path, gamma=0.9)


TRAP = """
import pathlib, gymnasium, torch
pathlib.Path("sprung").touch()
Net = torch.nn.Identity
Wrapper = gymnasium.Wrapper
def make(): return gymnasium.make("CartPole-v1")
"""


@pytest.fixture
def trap(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text(TRAP)
    monkeypatch.syspath_prepend(tmp_path)
    yield Path("sprung")
    sys.modules.pop("trap", None)


def edited(path, edit):
    checkpoint = torch.load(path, weights_only=True)
    edit(checkpoint)
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize(
    "edit",
    [
        lambda stored: stored.update(env="trap:make"),
        lambda stored: stored["evaluation"].update(env="trap:CartPole-v1"),
        lambda stored: stored["env_options"].update(wrappers=["trap.Wrapper"]),
        lambda stored: stored["network"].update(encoder={"class_path": "trap.Net"}),
    ],
)
def test_named_code_is_imported_only_when_allowed(edit, trap):
    path = edited(save(fit(small())), lambda checkpoint: edit(checkpoint["hyper_parameters"]))
    for allowed in ([], ["tra"]):
        with pytest.raises(PPOError, match=r"allow_import=\['trap'\]"):
            PPOModule.load_from_checkpoint(path, allow_import=allowed).evaluate(1)
    assert not trap.exists()
    assert PPOModule.load_from_checkpoint(path, allow_import=["trap"]).evaluate(1).lengths[0] > 5
    assert trap.exists()


def test_lightnings_own_ways_of_importing_are_closed(trap):
    def edit(checkpoint):
        checkpoint["hyper_parameters"]["_instantiator"] = "trap.make"
        checkpoint["hyper_parameters"]["env_options"]["kwargs"] = {"x": {"class_path": "trap.Net"}}

    path = edited(fit_and_save(small(), "."), edit)
    assert PPOModule.load_from_checkpoint(path).env_steps == 128
    assert fit(small(total_timesteps=256), ckpt_path=path).env_steps == 256
    assert not trap.exists()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (flip_a_bit, "truncated or damaged"),
        (lambda path: path.unlink(), "Cannot read the checkpoint.*No such file"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a checkpoint of ppo-lightning"),
        (lambda path: torch.save(Path("a"), path), "holds Python objects"),
        (
            lambda path: edited(path, lambda c: c["ppo_lightning"].update(format_version=99)),
            "format 99, from a newer",
        ),
        (
            lambda path: edited(path, lambda c: c["ppo_lightning"]["run"].update(novelty=1)),
            "holds novelty, from a newer",
        ),
    ],
)
def test_a_bad_file_gets_a_clear_message(spoil, message):
    spoil(path := fit_and_save(small(), "."))
    with pytest.raises(PPOError, match=message):
        PPOModule.load_from_checkpoint(path)
    with pytest.raises(PPOError, match=message):
        fit(small(), ckpt_path=path)


def test_an_earlier_formats_file_that_holds_objects_still_tells_whose_it_is():
    checkpoint = torch.load(FORMATS / "3-limited.ckpt", weights_only=True)
    torch.save(checkpoint | {"mine": np.eye(2)}, "mine.ckpt")
    seed = checkpoint["ppo_lightning"]["run"]["seed"]
    assert peek_checkpoint("mine.ckpt")["ppo_lightning"]["run"]["seed"] == seed


def test_a_finished_module_can_be_tested_from_its_best_checkpoint():
    fit_and_save(module := small(total_timesteps=512, evaluation={"every": 128}), ".")
    best = float(module.trainer.checkpoint_callback.best_model_score)
    module.trainer.test(module, ckpt_path="best", verbose=False)
    assert module.evaluate().mean_return == pytest.approx(best)


@pytest.fixture
def noise_by_turn(monkeypatch):
    """Before version 0.3, a game's noise went to its moves in the order that they were made."""
    show, decide, places = BatchedPlayer.show, BatchedPlayer.decide, {}

    def show_in_the_next_seat(player, t, game, place, *seen):
        t, seat = places.get(player, (0, 0))
        places[player] = t, seat + 1
        return show(player, t, seat, place, *seen)

    def end_the_round(player):
        places[player] = places[player][0] + 1, 0
        decide(player)

    monkeypatch.setattr(BatchedPlayer, "show", show_in_the_next_seat)
    monkeypatch.setattr(BatchedPlayer, "decide", end_the_round)


@pytest.mark.parametrize("expected", sorted(FORMATS.glob("*.json")), ids=lambda path: path.stem)
def test_every_released_format_opens_whole(expected, noise_by_turn):
    """These files are never written again: each release must pass on them as they are."""
    path, expected = expected.with_suffix(".ckpt"), json.loads(expected.read_text())
    module = PPOModule.load_from_checkpoint(path, allow_import=["mpe2"])
    observation, who = expected["observation"], {"agent": expected.get("agent")}
    action, state = module.predict(observation, action_masks=expected["action_masks"], **who)
    found = {"action": action, "state": state, "value": module.predict_value(observation, **who)}
    for key, value in found.items():
        if isinstance(value, dict):
            value = [tree_map(np.ndarray.tolist, value)]
            torch.testing.assert_close(value, [expected[key]], rtol=0, atol=1e-5)
        elif value is not None:
            np.testing.assert_allclose(value, expected[key], atol=1e-5)
    assert module.env_steps == expected["env_steps"]
    if "resumed_action" in expected and REPLAYS:
        trainer().fit(module, ckpt_path=path)
        np.testing.assert_allclose(
            module.predict(observation, **who)[0], expected["resumed_action"], atol=1e-3
        )


@pytest.mark.skipif(not REPLAYS, reason="the episodes cannot be replayed")
def test_format_1_resumes_though_its_optimisers_lack_what_was_frozen():
    module = PPOModule.load_from_checkpoint(path := FORMATS / "1-frozen.ckpt")
    frozen = module.actor.body[0].weight.requires_grad_(False)
    trainer().fit(module, ckpt_path=path)
    expected = json.loads(path.with_suffix(".json").read_text())["resumed_with_a_frozen_layer"]
    assert frozen not in module.trainer.optimizers[0].state
    assert module.actor.body[2].bias.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_file_from_before_a_setting_or_an_entry_existed_resumes_with_the_default():
    def drop(checkpoint):
        stored, run = checkpoint["hyper_parameters"], checkpoint["ppo_lightning"]["run"]
        del (
            stored["target_kl"],
            stored["network"]["mask_as_input"],
            stored["update"],
            run["crashes"],
        )

    whole = fit_and_save(small(total_timesteps=256), "whole")
    path = edited(fit_and_save(first := small(total_timesteps=256), "parts", max_epochs=1), drop)
    assert (module := PPOModule.load_from_checkpoint(path)).settings == first.settings
    assert not differences(whole, fit_and_save(module, "parts", ckpt_path=path))
