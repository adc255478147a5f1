from pathlib import Path

import gymnasium
import numpy as np
import pytest

from ppo_lightning.tools.search.configs import RunConfig
from ppo_lightning.tools.search.resuming import record_of
from tests.support.games import Nim
from tests.support.processes import in_new_process
from tests.support.running import fit, save, small
from tests.support.wages import MODEL

SCRIPT = """
import dataclasses, enum, functools, gymnasium, numpy as np, torch
from ppo_lightning import PPOModule
from tests.support.wages import Paid

class Mine(Paid):
    def __init__(self, **kwargs):
        super().__init__(X if "secret" in {"secret", "words"} else 0)

class Sub(PPOModule):
    def rewards(self, rollout):
        return super().rewards(rollout) * X

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, X)

@dataclasses.dataclass
class Level:
    size: int = 0
    def make(self):
        return Paid(self.size)

Kind = enum.Enum("Kind", {"EASY": X})

def holding(value):
    return {"env": lambda thing: Paid(), "env_options": {"kwargs": {"thing": value}}}

def enclosing(value):
    return lambda: Paid(value)
"""
KINDS = [
    "{'env': functools.partial(Paid, X)}",
    "{'env': lambda: Paid(X)}",
    "{'env': eval(f'lambda: Paid({X})')}",
    "{'env': lambda wage=X: Paid(wage)}",
    "{'env': enclosing(X)}",
    "{'env': Level(X).make}",
    "{'env': Mine}",
    "{'env': gymnasium.register('Mine-v0', Paid, kwargs={'wage': X}) or 'Mine-v0'}",
    "{'module': Sub, 'model': MODEL}",
    "{'learning_rate': lambda progress: X * 1e-4}",
    "{'network': {'encoder': Net}}",
    "{'env_options': {'wrappers': [lambda env: gymnasium.wrappers.TimeLimit(env, X)]}}",
    "{'evaluation': {'env': enclosing(X)}}",
    "holding(np.where(np.arange(5000) == 2500, X, 0))",
    "holding(torch.full([2], X))",
    "holding(Level(X))",
    "holding(Kind.EASY)",
    "holding(np.random.default_rng(X))",
    "holding(gymnasium.spaces.Discrete(X))",
]


def fingerprint_of(source):
    config = RunConfig.read(source if "model" in source else MODEL | source)
    return record_of(config, config.build())["fingerprint"]


def fingerprints(x):
    """As a script would make them."""
    found = {}
    for kind in KINDS:
        namespace = {"__name__": "__main__", "X": x, "MODEL": MODEL}
        exec(SCRIPT, namespace)
        found[kind] = fingerprint_of(eval(kind, namespace))
        gymnasium.registry.pop("Mine-v0", None)
    return found


def test_objects_count_by_their_content_in_any_process():
    ours, others = fingerprints(1), fingerprints(2)
    assert [kind for kind in KINDS if ours[kind] == others[kind]] == []
    assert fingerprints(1) == ours
    assert in_new_process(fingerprints, 1) == ours


def test_the_code_of_a_users_modules_counts_but_not_its_comments(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("pay_rates.py").write_text("WAGE = 1")
    Path("paying.py").write_text(
        "import pay_rates, tests.support.wages as w\nmake = lambda: w.Paid(pay_rates.WAGE)"
    )
    first = fingerprint_of({"env": "paying:make"})
    Path("pay_rates.py").write_text("WAGE = 1  # an hour")
    assert fingerprint_of({"env": "paying:make"}) == first
    Path("pay_rates.py").write_text("WAGE = 2")
    assert fingerprint_of({"env": "paying:make"}) != first


def test_a_notebook_cell_may_be_run_again():
    def in_cell(number):
        namespace = {"__name__": "__main__", "X": 1}
        cell = "\n" * number + SCRIPT + "make = lambda: Mine() if Level() else None"
        exec(compile(cell, f"<cell {number}>", "exec"), namespace)
        return fingerprint_of({"env": namespace["make"]})

    assert in_cell(1) == in_cell(2)


@pytest.mark.parametrize("setting", ["init_from", "fixed"])
def test_the_weights_in_a_checkpoint_count(setting):
    def with_weights_from(seed):
        path = save(fit(small(Nim, seed=seed, engine="torch")))
        named = (
            {"init_from": path} if setting == "init_from" else {"agents": {"fixed": {"o": path}}}
        )
        return lambda: fingerprint_of({"env": Nim, **named})

    first = with_weights_from(0)
    assert (before := first()) == first() and with_weights_from(1)() != before


@pytest.mark.parametrize(
    ("name", "file"),
    [("a.npz", "a.npz"), ("a.NPZ", "a.NPZ"), ("a", "a"), ("minari:a-v0", "a-v0/data/main")],
)
def test_the_contents_of_demonstrations_count(name, file, monkeypatch):
    def with_action(action):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_bytes(np.full(9, action).tobytes())
        return fingerprint_of({"demonstrations": name})

    if name.startswith("minari:"):
        pytest.importorskip("minari")
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    assert with_action(0) == with_action(0) != with_action(1)


@pytest.mark.parametrize("env", ["CartPole-v1", "CartPole", "gymnasium:Pendulum-v1"])
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_an_ordinary_config_is_known_again(env):
    assert fingerprint_of({"env": env}) == fingerprint_of({"env": env, "seed": 3})
