"""Several agents, together with all else that the library does."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from lightning import Callback
from torch import nn

from ppo_lightning import PPOError, PPOModule, tune
from tests.support.command import SHORT, run
from tests.support.games import Nim, Shifts, Signal
from tests.support.processes import on_two_ranks
from tests.support.running import (
    Watch,
    differences,
    fit,
    fit_and_save,
    learn,
    read_rows,
    small,
    watch,
    weights,
)

POOL = {"agents": {"opponents": "pool", "pool_size": 3}}
MEMORY = {"network": {"memory": "gru", "memory_size": 16}}


def test_groups_of_other_spaces_learn_to_signal_with_memory_and_masks():
    module = learn(Signal, 12_000, watcher := Watch(), **MEMORY)
    assert list(module.group_policies) == list(watcher.rollouts[0].groups) == ["teller", "guesser"]
    assert module.evaluate(20).by_agent == {"teller": 1, "guesser": 1}
    row = watcher.metrics[0]
    own = row["train/entropy_loss/teller"], row["train/entropy_loss/guesser"]
    assert own == pytest.approx([-np.log(2)] * 2, abs=0.05)
    assert row["train/entropy_loss"] == pytest.approx(np.mean(own))


@pytest.mark.parametrize("opponents", ["latest", "pool"])
def test_self_play_finds_the_winning_moves(opponents):
    module = learn(Nim, 20_000, agents={"opponents": opponents})
    stones = np.array([1, 2, 4, 5, 7, 8])
    seen = {"observation": stones, "action_mask": np.stack([stones > 0, stones > 1], 1)}
    assert module.predict(seen, agent="x")[0].tolist() == (stones % 3 - 1).tolist()
    evaluation = module.evaluate(100)
    assert evaluation.mean_return == 0 and evaluation.against_random > 0.6
    assert (evaluation.against_pool is not None) == (opponents == "pool")


def test_the_pool_is_bounded_and_its_moves_are_not_learned_from():
    class Counts(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.samples = [*getattr(self, "samples", []), batch.n_samples]

    counts = {}
    for name, settings in {"latest": {}, "pool": POOL}.items():
        module = small(Nim, total_timesteps=2048, learning_rate=0, **settings)
        path = fit_and_save(module, name, counter := Counts())
        counts[name] = sum(counter.samples)
    # In half of the episodes, half of the moves are the pool's.
    assert counts["pool"] / counts["latest"] == pytest.approx(0.75, abs=0.05)
    assert list(torch.load(path)["ppo_lightning"]["run"]["features"]["multiagent"]["pool"]) == [
        0,
        768,
        1536,
    ]
    longer = fit_and_save(small(Nim, total_timesteps=4096, **POOL), "longer", ckpt_path=path)
    assert list(torch.load(longer)["ppo_lightning"]["run"]["features"]["multiagent"]["pool"]) == [
        768,
        1536,
        2944,
    ]


def test_the_score_against_others_chooses_the_best_checkpoint():
    module = small(Nim, total_timesteps=1024, evaluation={"every": 128}, learning_rate=0.01, **POOL)
    fit_and_save(module, ".", watcher := Watch())
    rows = watcher.metrics
    assert {row["eval/mean_reward"] for row in rows} == {0}
    eligible = rows[:1] + [row for row in rows if row["eval/against_pool"] >= 0]
    wanted = max(eligible, key=lambda row: (row["eval/against_random"], row["time/iterations"]))
    best = PPOModule.load_from_checkpoint("checkpoints/best.ckpt", allow_import=["tests"])
    assert best.env_steps == wanted["time/total_timesteps"] > 128
    assert best.evaluate().against_random == wanted["eval/against_random"]


@pytest.mark.parametrize(
    "settings",
    [
        {"env": Nim, **POOL, **MEMORY, "n_steps": 11},
        {"env": Signal, **MEMORY, "agents": {"critic": "central"}},
        {"env": Shifts, "agents": {"groups": {"early": ["b", "a"], "late": ["c"]}}, "n_steps": 3},
        {
            "env": Signal,
            **MEMORY,
            "agents": {"critic": "central"},
            "env_options": {"frame_stack": 3},
        },
        {
            "env": Nim,
            **POOL,
            "n_steps": 11,
            "env_options": {"frame_stack": 2, "whole_episodes": True},
        },
    ],
)
def test_a_resume_is_exact(settings, engine):
    def train(folder, **options):
        module = small(**settings, total_timesteps=300, engine=engine)
        return fit_and_save(module, folder, **options)

    whole, part = train("whole"), train("parts", max_epochs=2)
    assert differences(whole, part)
    assert not differences(whole, train("parts", ckpt_path=part))


def test_both_engines_learn_the_same():
    fused, plain = (fit(small(Signal, engine=name, **MEMORY)) for name in ("fused", "torch"))
    torch.testing.assert_close(weights(fused), weights(plain), rtol=0, atol=1e-5)


def on_a_rank(rank, env, engine):
    module = small(env, total_timesteps=512, engine=engine, **POOL)
    fit_and_save(module, "run", watcher := Watch(), strategy="ddp", devices=2)
    return weights(module).tolist(), module.env_steps, watcher.metrics[-1]["rollout/ep_len_mean"]


@pytest.mark.parametrize(("env", "engine"), [(Signal, "torch"), (Signal, "fused"), (Nim, "fused")])
def test_two_processes_hold_the_same_weights(env, engine):
    first, second = on_two_ranks(on_a_rank, env, engine)
    assert first == second and first[1] == 512
    moved = torch.tensor(first[0]) != weights(small(env, **POOL))
    assert moved[:64].any() and moved[-64:].all()


def test_a_failure_in_one_group_undoes_the_others_update(engine):
    class Fails(PPOModule):
        def rewards(self, rollout):
            if rollout.group == "guesser":
                raise OSError("late")
            return rollout.rewards

    with pytest.raises(OSError, match="late"):
        fit(module := small(Signal, Fails, engine=engine))
    assert torch.equal(weights(module), weights(small(Signal)))


def test_each_group_gets_its_own_copy_of_a_network():
    groups = {"groups": {"one": ["a"], "other": ["b", "c"]}}

    class Actor(nn.Linear):
        def forward(self, observation):
            return super().forward(observation["own"])

    module = fit(small(Shifts, agents=groups, network={"actor": (given := Actor(2, 2))}))
    one, other = (policy.actor.body for policy in module.group_policies.values())
    assert one is given and not torch.equal(one.weight, other.weight)
    with pytest.raises(PPOError, match="group_policies"):
        _ = module.actor


def test_a_curriculum_reaches_the_games():
    class Raise(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.envs.set_attr("gain", 5.0)

    (rollouts,) = watch(small(Signal), Raise()).rollouts
    assert set(rollouts.groups["teller"].rewards.tolist()) == {0, 5}


def test_one_agents_policy_is_exported_without_the_state():
    module = fit(small(Shifts, agents={"critic": "central"}))
    module.actor.body[-1].weight.data *= 100
    seen, actions = np.random.default_rng(0).normal(3, 3, (200, 2)).astype(np.float32), {}
    for agent in "ac":
        actions[agent] = module.predict(seen, agent=agent)[0].tolist()
        module.export("policy.py", agent=agent)
        assert runpy.run_path("policy.py")["predict"](seen)[0].tolist() == actions[agent]
    assert actions["a"] != actions["c"]
    module.export("policy.onnx", agent="c")
    session = onnxruntime.InferenceSession("policy.onnx")
    assert session.run(None, {"observation": seen})[0].tolist() == actions["c"]


def test_predict_and_exports_take_an_agents_frames_and_obey_the_newest_mask():
    module = fit(small(Nim, env_options={"frame_stack": 2}))
    module.actor.body[-1].bias.data[1] = 100
    stones = np.array([[3, 1], [1, 3]])
    seen = {"observation": stones, "action_mask": np.int8(np.stack([stones > 0, stones > 1], 2))}
    module.export("policy.py", agent="o")
    assert module.predict(seen, agent="o")[0].tolist() == [0, 1]
    assert runpy.run_path("policy.py")["predict"](seen)[0].tolist() == [0, 1]
    assert len(module.evaluate(3).returns) == 3


def test_the_commands_work_on_a_real_game(capsys):
    env = "pettingzoo.classic.tictactoe_v3:env"
    run(f"fit --model.env {env} {SHORT} --model.preset auto --model.evaluation.every 256")
    (folder,) = Path("runs").iterdir()
    assert "eval/return/player_2" in read_rows(folder / "metrics.csv")[-1]
    stored = f"--ckpt_path {folder}/checkpoints/last.ckpt --allow_import pettingzoo"
    run(f"test {stored}")
    assert "against a random player: " in capsys.readouterr().out
    run(f"record {stored} --output game.gif")
    assert Path("game.gif").read_bytes().startswith(b"GIF")
    run(f"export {stored} --agent player_2 --output policy.py")
    seen = {"observation": np.zeros((3, 3, 2)), "action_mask": np.arange(9) == 7}
    assert runpy.run_path("policy.py")["predict"](seen)[0] == 7


def test_tune_scores_rivals_against_a_random_player(forked_workers):
    config = {"env": Nim, "total_timesteps": 2048, "n_steps": 32, "learning_rate": 0.0}
    config["evaluation"] = {"n_episodes": 100}
    tune(config, trials=2, seeds=1, out="tuned.yaml", space={"learning_rate": [0.003]})
    assert "learning_rate: 0.003" in Path("tuned.yaml").read_text()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (
            Shifts,
            {"agents": {"groups": {"all": ["a", "b", "z"]}}},
            "names 'z', but the agents are a, b, c",
        ),
        (Shifts, {"agents": {"groups": {"some": ["a", "b"]}}}, "leaves out c"),
        (Shifts, {"agents": {"groups": {"one": ["a", "b"], "two": ["b", "c"]}}}, "names 'b' twice"),
        (Shifts, {"agents": {"groups": {"one": "a"}}}, "a list of its agents"),
        (
            Signal,
            {"agents": {"groups": {"all": ["teller", "guesser"]}}},
            "observation spaces differ",
        ),
        (
            "CartPole-v1",
            {"agents": {"critic": "central"}},
            "agents.critic is set, but env has a single",
        ),
        (
            Shifts,
            {"evaluation": {"every": 1, "env": Nim}},
            "evaluation.env has .'x', 'o'., who move in turns",
        ),
    ],
)
def test_bad_settings_name_the_cause(env, settings, message):
    with pytest.raises(PPOError, match=message):
        small(env, **settings)


def test_predict_needs_a_known_agent():
    for agent, message in {None: "Say which agent is meant", "z": "no agent 'z'.*a, b, c"}.items():
        with pytest.raises(PPOError, match=message):
            small(Shifts).predict([0, 0], agent=agent)
    with pytest.raises(PPOError, match="single agent"):
        small().predict([0, 0, 0, 0], agent="a")


@pytest.mark.parametrize(
    "sets", [{"choose_from": "tsaks"}, {"choose_from": {"action": "tsaks"}}, {"tables": ["tsaks"]}]
)
def test_a_set_that_no_agent_observes_is_refused_in_a_new_run(sets):
    # Earlier versions trained such runs, and their checkpoints must open.
    small(Nim, sets=sets).save("earlier.ckpt")
    assert PPOModule.load_from_checkpoint("earlier.ckpt").env_steps == 0
    with pytest.raises(PPOError, match="names 'tsaks', which no agent observes"):
        fit(small(Nim, sets=sets))
