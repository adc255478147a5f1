"""Format 4 read images and sequences otherwise, and kept each feature's state among the run's."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Dict, Sequence
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from pettingzoo import ParallelEnv

from ppo_lightning import PPOError, PPOModule
from ppo_lightning.cli import main
from tests.support.envs import UNIT, Bandit
from tests.support.running import SMALL, fit, save, small, watch

FORMATS = Path(__file__).parent / "formats"
BOARD = Box(0, 1, (3, 3, 4), np.uint8)
SPACES = {
    "board": BOARD,
    "images": Dict(board=BOARD, view=Box(0, 1, (3, 4, 2), np.uint8)),
    "sequence": Sequence(Box(-1, 1, (2,)), stack=True),
}
# The program that wrote the files.
SETTINGS = {
    "network": {"hidden_sizes": [4], "image_features": 2, "share_encoder": True},
    "sets": {"hidden_size": 4},
    "n_envs": 2,
    "engine": "torch",
    "learning_rate": 0.003,
}


def env(name):
    return Bandit(SPACES[name])


def recorded(name):
    path = FORMATS / f"4-{name}.ckpt"
    return path, json.loads(path.with_suffix(".json").read_text())


@pytest.mark.parametrize("name", SPACES)
def test_the_program_that_wrote_it_resumes_it(name):
    path, expected = recorded(name)
    module = fit(small(lambda: env(name), **SETTINGS), ckpt_path=path)
    for one in (module, PPOModule.load_from_checkpoint(save(module))):
        action, _ = one.predict(expected["observation"])
        assert action == pytest.approx(expected["action_after_resuming"], abs=1e-4)


@pytest.mark.parametrize("name", SPACES)
def test_its_config_resumes_it(name):
    path, expected = recorded(name)
    model = SMALL | SETTINGS | {"env": f"{__name__}:env", "env_options": {"kwargs": {"name": name}}}
    Path("config.yaml").write_text(yaml.safe_dump({"model": model}))
    main(
        [
            "fit",
            "--config",
            "config.yaml",
            "--ckpt_path",
            str(path),
            "--trainer.default_root_dir=runs",
        ]
    )
    (last,) = Path().rglob("last.ckpt")
    action, _ = PPOModule.load_from_checkpoint(last).predict(expected["observation"])
    assert action == pytest.approx(expected["action_after_resuming"], abs=1e-4)


@pytest.mark.parametrize("name", SPACES)
def test_a_warm_start_from_it_acts_the_same(name):
    path, expected = recorded(name)
    action, _ = PPOModule(lambda: env(name), init_from=path).predict(expected["observation"])
    assert action == pytest.approx(expected["action"], abs=1e-6)


def test_a_warm_start_from_it_may_add_the_order():
    path, expected = recorded("sequence")
    settings = {"sets": {"ordered": ["observation"]}, "total_timesteps": 512, "engine": "torch"}
    module = small(lambda: env("sequence"), init_from=path, **settings)
    series = np.array(expected["observation"])
    assert module.predict(series)[0] == pytest.approx(expected["action"], abs=1e-6)
    assert abs(fit(module).predict_value(series) - module.predict_value(series[::-1])) > 1e-5


@pytest.mark.filterwarnings("ignore:.*The last model of the previous `fit`")
def test_lightnings_automatic_resume_knows_it_for_the_programs_own():
    path, expected = recorded("board")
    module = small(lambda: env("board"), **SETTINGS)
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["hyper_parameters"]["env"] = module.hparams["env"]
    torch.save(checkpoint, "on_exception.ckpt")
    action, _ = fit(module, OnExceptionCheckpoint("."), enable_checkpointing=True).predict(
        expected["observation"]
    )
    assert action == pytest.approx(expected["action_after_resuming"], abs=1e-4)


def test_another_reading_is_refused():
    settings = SETTINGS | {"network": SETTINGS["network"] | {"channels": "last"}}
    with pytest.raises(PPOError, match="channels cannot change: .* with 'first'"):
        fit(small(lambda: env("board"), **settings), ckpt_path=recorded("board")[0])


class Duel(ParallelEnv):
    """Each sees a board and a history. It keeps what the second saw and did."""

    possible_agents, metadata = ["first", "second"], {}

    def __init__(self, moves):
        self._space, self._moves = Dict(board=BOARD, past=Sequence(UNIT, stack=True)), moves
        self.np_random = np.random.default_rng(0)

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return UNIT

    def reset(self, seed=None, options=None):
        rng = self.np_random = self.np_random if seed is None else np.random.default_rng(seed)
        self._seen = {"board": rng.integers(2, size=BOARD.shape), "past": rng.random((3, 1))}
        self.agents = [*self.possible_agents]
        return dict.fromkeys(self.agents, self._seen), {agent: {} for agent in self.agents}

    def step(self, actions):
        self._moves.append((self._seen, actions["second"]))
        self.agents = []
        outcome = self._seen, float(actions["first"][0]), True, False, {}
        return tuple(dict.fromkeys(self.possible_agents, part) for part in outcome)


def test_a_game_resumes_from_it_and_plays_against_it():
    path, expected = recorded("duel")
    module = fit(small(lambda: Duel([]), **SETTINGS), ckpt_path=path)
    action, _ = module.predict(expected["observation"], agent="second")
    assert action == pytest.approx(expected["action_after_resuming"], abs=1e-4)
    moves, stored = [], PPOModule.load_from_checkpoint(path)
    small(lambda: Duel(moves), agents={"fixed": {"second": path}}).evaluate(3)
    assert len(moves) >= 3
    for seen, action in moves:
        assert action == pytest.approx(stored.predict(seen, agent="second")[0], abs=1e-6)


def test_it_resumes_without_the_rules_that_are_gone_and_says_so_once(caplog):
    path, _ = recorded("preset")
    stored = torch.load(path)["ppo_lightning"]["run"]
    module = PPOModule.load_from_checkpoint(path, allow_import=["benchmarks"])
    features = module.live_run.state.features
    assert torch.equal(features["novelty"]["groups"][0]["visited"], stored["visited"][0])
    assert "stage" not in features["novelty"]["groups"][0]
    torch.testing.assert_close(
        features["constraints"]["critics"]["0/cold"][0], stored["cost_critics"]["0/cold"][0]
    )
    with caplog.at_level(logging.INFO):
        watcher = watch(module, ckpt_path=path, max_epochs=5)
        fit(module, ckpt_path=save(module))
    assert watcher.rollouts[0].gamma == module.settings.gamma and module.settings.update.bootstrap
    assert caplog.text.count("That rule is gone") == 3 and module.env_steps == 512


def test_a_cloned_run_keeps_its_clone():
    path, _ = recorded("cloned")
    module = fit(PPOModule.load_from_checkpoint(path, allow_import=["benchmarks"]), ckpt_path=path)
    kept = module.live_run.state.features["clone_penalty"]["weights"]
    torch.testing.assert_close(kept, torch.load(path)["ppo_lightning"]["run"]["clone"])
    assert module.env_steps == 256
