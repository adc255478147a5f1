"""The module and each exported file flag the same observations, and the files name their origin."""

import json
import runpy
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch.utils._pytree import tree_leaves, tree_map

from ppo_lightning import PPOError, PPOModule
from tests.export.test_plain_export import flat, masked
from tests.support.envs import Bandit
from tests.support.graphs import compiled
from tests.support.running import ROOT, fit, fit_and_save, small
from tests.support.sets import SETS, Everything
from tests.support.spaces import samples, stack

ROWS, INF = 20_000, np.inf


def fitted(space, data, **settings):
    module = small(lambda: Bandit(space), **settings)
    module.fit_statistics(data)
    return module


def rare(rng, share):
    return rng.random(ROWS) < share


# The space's bounds, how values are drawn, and a value that must be flagged.
FEATURES = {
    "normal": (-INF, INF, lambda rng: rng.normal(3, 2, ROWS), -100),
    "heavy tails": (-INF, INF, lambda rng: rng.standard_t(2.5, ROWS), 500),
    "lognormal": (0, INF, lambda rng: rng.lognormal(0, 2, ROWS), 1e5),
    "signed spikes": (-INF, INF, lambda rng: rare(rng, 0.004) * rng.normal(size=ROWS), 30),
    "rare sizes": (0, 1e6, lambda rng: rare(rng, 0.002) * rng.exponential(size=ROWS), 300),
    "bounded": (-8, 8, lambda rng: rng.normal(0, 2, ROWS).clip(-8, 8), 25),
    "loose bounds": (-1e6, 1e6, lambda rng: rng.normal(100, 5, ROWS), 1000),
    "wrong bounds": (0, 1, lambda rng: rng.standard_t(3, ROWS) * 50, 1e4),
    "constant": (-INF, INF, lambda rng: np.full(ROWS, 0.7), 0.8),
    "tiny": (-1, 1, lambda rng: rng.normal(0, 1e-7, ROWS), 1e-4),
    "timestamp": (0, INF, lambda rng: rng.normal(1.7e9, 1, ROWS), 1.7e9 + 100),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_features_own_values_are_familiar_and_a_far_one_is_not(name):
    (low, high, draw, far), rng = FEATURES[name], np.random.default_rng(0)
    module = fitted(Box(low, high, (1,), np.float64), draw(rng)[:, None])
    # Each flagged batch holds at least one flagged row, and seldom two.
    assert (
        sum(bool(module.unfamiliar(rows)) for rows in draw(rng).reshape(-1, 10, 1)) <= ROWS / 1000
    )
    for value in far, np.nan, INF, -INF:
        assert module.unfamiliar([value]) == ["observation[0]"]


@pytest.mark.parametrize(("low", "high", "off"), [(0, 1, 0), (-INF, INF, 0), (-1, 1, -1)])
def test_rare_one_hot_columns_are_familiar_unless_training_never_saw_them(low, high, off):
    rows = np.where(np.eye(1500, dtype=bool), 1, off).astype(np.float32)
    module = fitted(Box(low, high, (1500,)), rows[:-1])
    assert module.unfamiliar(rows) == ["observation[1499]"]
    assert module.unfamiliar(rows[7] + 5 * (rows[7] > 0)) == ["observation[7]"]


def test_without_statistics_only_the_space_counts_and_new_ones_count_at_once():
    module = small(lambda: Bandit(Box(np.float32([-8, -INF]), np.float32([8, INF]))))
    assert module.unfamiliar([20, 1e30]) == []
    assert module.unfamiliar([-300, np.nan]) == ["observation[0]", "observation[1]"]
    module.fit_statistics(np.random.default_rng(0).normal(size=(50, 2)))
    assert module.unfamiliar([0, 1e3]) == ["observation[1]"]
    with pytest.raises(PPOError, match="has shape"):
        module.unfamiliar([0, 0, 0])


def test_an_old_checkpoint_and_a_policy_that_does_not_normalise_have_limits():
    old = PPOModule.load_from_checkpoint(ROOT / "tests/checkpoint/formats/1-pendulum.ckpt")
    assert (old.unfamiliar([1, 0, -300]), old.unfamiliar([1, 0, 1])) == (["observation[2]"], [])
    raw = fit(small(normalize={"observations": False}, engine="torch"))
    assert raw.unfamiliar([0, -300, 0, 0]) == ["observation[1]"]


def onnx_flags(module):
    """A function from a batch of positional inputs to the ONNX file's flags."""
    module.export("policy.onnx", unfamiliar=True)
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [one.name for one in session.get_inputs()]

    def flags(*inputs):
        given = dict(zip(names, tree_leaves(inputs), strict=True))
        return session.run(["unfamiliar"], given)[0].tolist()

    return flags


def test_the_files_flag_what_the_module_does_with_keys_images_masks_and_memory():
    key = "a\\ */ é"
    space = Dict(
        {
            key: Box(-8, 8, (2, 2)),
            "cell": Discrete(3, start=10),
            "flags": MultiBinary(2),
            "picture": Box(0, 1, (16, 16, 1)),
            "secret": Box(-1, 1, (1,)),
        }
    )
    module = small(masked(space), network={"memory": "gru", "critic_only_keys": ["secret"]})
    module.fit_statistics(stack(space, samples(space, 50)))
    module.policy.trained_with_masks.fill_(True)
    module.export("policy.py")
    in_numpy, in_c = runpy.run_path("policy.py")["unfamiliar"], compiled(module)
    in_onnx, mask = onnx_flags(module), np.ones(16, bool)
    for spoiled, place, value, name, status in [
        ("cell", 0, 12, None, 0),
        (key, 2, -300, f"{key}[1, 0]", 3),
        (key, 0, np.nan, f"{key}[0, 0]", 1),
        ("cell", 0, 99, "cell", 5),
        ("flags", 1, 2, "flags[1]", 7),
        ("picture", 3, 255, "picture", 11),
        ("picture", 0, INF, "picture", 8),
    ]:
        batch = dict(stack(space, samples(space, 2)))
        batch[spoiled].reshape(2, -1)[1, place] = value
        batch["secret"][:] = np.nan
        expected = [f"observation.{name}"] if name else []
        assert module.unfamiliar(batch) == expected
        del batch["secret"]
        one = {k: rows[1] for k, rows in batch.items()}
        assert module.unfamiliar(one) == in_numpy(one) == in_numpy(batch) == expected
        states = np.zeros((2, module.actor.state_size), np.float32)
        assert in_onnx(batch, np.stack([mask] * 2), states) == [False, bool(name)]
        assert in_c(flat(one), np.zeros(6, np.float32), mask, states[0]) == status


def test_a_key_with_a_quote_stays_text_or_is_refused():
    key = "a\"'"
    module = small(lambda: Bandit(Dict({key: Box(-1, 1, (1,))})))
    module.export("policy.py")
    assert runpy.run_path("policy.py")["unfamiliar"]({key: [9]}) == [f"observation.{key}[0]"]
    with pytest.raises(PPOError, match="misread the quote"):
        module.export("policy.pt2")


def test_the_elements_of_sets_are_checked_and_a_tables_padding_is_not():
    module, env = small(Everything, sets=SETS | {"message_layers": 0}), Everything()
    seen = [env.reset(seed=seed)[0] for seed in range(60)]
    for one in seen:
        one["table"] += 1000 * (one["table"] != 0)
    batch = {key: [one[key] for one in seen] for key in seen[0]}
    batch["town"] = {"map": [town["map"] for town in batch["town"]]}
    module.fit_statistics(batch)
    module.export("policy.py")
    module.export("policy.pt2", unfamiliar=True)
    in_numpy = runpy.run_path("policy.py")["unfamiliar"]
    program = torch.export.load("policy.pt2").module()
    assert module.unfamiliar(batch) == in_numpy(batch) == []
    one = next(x for x in seen if len(x["town"]["map"].edges) > 1 and not x["table"].all())
    one["notes"], graph = np.ones((2, 2), np.float32), one["town"]["map"]
    inputs = {key: one[key] for key in env.observation_space} | {"town": {"map": graph._asdict()}}
    for array, value, name in [
        (one["jobs"]["kind"], 1, None),
        (one["jobs"]["kind"], 9, "jobs.kind[:]"),
        (one["jobs"]["size"], np.nan, "jobs.size[:, 0]"),
        (one["table"][one["table"].any(1).argmax()], 1, "table[:, 0]"),
        (graph.nodes, -300, "town.map.nodes[:, 0]"),
        (graph.edges, 2, "town.map.edges[:]"),
    ]:
        before, array.flat[0] = array.flat[0], value
        assert module.unfamiliar(one) == in_numpy(one) == [f"observation.{name}"] * bool(name)
        given = tree_map(lambda part: torch.as_tensor(part)[None], inputs)
        assert program(given)[-1].tolist() == [bool(name)]
        array.flat[0] = before


def test_an_agent_is_held_to_its_own_groups_statistics():
    from mpe2.simple_speaker_listener_v4 import parallel_env

    module, rng = small(parallel_env), np.random.default_rng(0)
    module.fit_statistics(rng.normal(1000, 1, (50, 3)), agent="speaker_0")
    module.fit_statistics(rng.normal(0, 1, (50, 11)), agent="listener_0")
    module.export("policy.py", agent="speaker_0")
    in_numpy, seen = runpy.run_path("policy.py")["unfamiliar"], [1000, 0, 1000]
    assert module.unfamiliar(seen, agent="speaker_0") == in_numpy(seen) == ["observation[1]"]
    assert module.unfamiliar(np.zeros(11), agent="listener_0") == []


def output_of_c(program, *others):
    Path("main.c").write_text(f"#include <stdio.h>\n{program}")
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2", "-o", "main"]
    subprocess.run(["cc", *flags, "main.c", *others, "-lm"], check=True)
    return subprocess.run(["./main"], check=True, capture_output=True).stdout.decode()


def test_a_program_that_declares_the_function_without_a_status_still_runs():
    (module := small()).export("policy.c")
    program = """void policy_predict(const float *observation, float *action);
int main(void) { float x[] = {0, 1, 0, -1}, a = 7; policy_predict(x, &a); printf("%g", a); }
"""
    assert output_of_c(program, "policy.c") == str(module.predict([0, 1, 0, -1])[0])


def test_each_file_names_its_run_as_text():
    name = 'a"""b\' *??) \\n é\n#define POLICY_MASK_SIZE'
    path = fit_and_save(trained := small(engine="torch", seed=3), name)
    run_id = torch.load(path)["callbacks"]["ppo_lightning"]["run"]
    expected = {"run": name, "run_id": run_id, "env": "CartPole-v1", "seed": 3}
    expected |= {"step": trained.env_steps, "version": version("ppo-lightning")}
    trained.export("policy.py")
    PPOModule.load_from_checkpoint(shutil.copy(path, "moved.ckpt")).export("moved.py")
    assert runpy.run_path("moved.py")["ORIGIN"] == expected | {"run": "CartPole-v1, seed 3"}
    for ending in "c", "onnx", "pt2":
        PPOModule.load_from_checkpoint(path).export(f"policy.{ending}")
    torch.export.load("policy.pt2", extra_files=(files := {"origin.json": ""}))
    assert runpy.run_path("policy.py")["ORIGIN"] == json.loads(files["origin.json"]) == expected
    in_onnx = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    assert in_onnx.items() >= {key: str(value) for key, value in expected.items()}.items()
    program = """#include "policy.c"
int main(void) { printf("%s|%d|%s", POLICY_RUN, POLICY_STEP, POLICY_VERSION); }
"""
    assert output_of_c(program) == "{run}|{step}|{version}".format(**expected)
