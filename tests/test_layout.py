"""Imports run one way, the core stands without the features, and the package keeps to itself."""

import ast
import collections
import re
import shutil
from pathlib import Path

from tests.support.processes import output_of, python
from tests.support.running import ROOT

FEATURES = {"fused", "multiagent", "extensions", "export", "sb3", "tools"}
# From the top down. A layer imports only those below it.
CORE = [
    *("module", "callbacks", "run", "checkpoint", "update", "rollout", "policy", "envs"),
    *("algorithm", "settings", "torch_private", "errors"),
]


def imports():
    """Yield each import's file, its folder, what it imports, and whether it runs with the file."""
    for name, code in sources().items():
        tree = ast.parse(code)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ppo_lightning"):
                target = f"{node.module}.{node.names[0].name}".split(".")[1]
                yield name, name.split("/")[0].removesuffix(".py"), target, node in tree.body


def test_no_layer_of_the_core_imports_one_above():
    within = {(source, target) for _, source, target, _ in imports() if source in CORE}
    assert ("module", "callbacks") in within
    for source, target in within:
        assert target in FEATURES or target in CORE[CORE.index(source) :], (source, target)


def test_the_core_imports_a_feature_only_where_it_is_used():
    found = collections.defaultdict(set)
    for name, source, target, is_eager in imports():
        if source in CORE and target in FEATURES:
            assert not is_eager, name
            found[target].add(name)
    assert found == {
        "fused": {"update/engine_selector.py", "policy/shortcut.py", "policy/prediction.py"},
        "multiagent": {"envs/making/probing.py", "policy/agents.py"},
        "extensions": {
            *("update/extension.py", "callbacks/evaluation.py", "callbacks/loop.py", "module.py")
        },
        "export": {"module.py"},
        "sb3": {"module.py"},
    }


def test_the_core_trains_evaluates_saves_and_resumes_with_the_features_deleted():
    def features(folder, _):
        return FEATURES if Path(folder).name == "ppo_lightning" else ()

    shutil.copytree(ROOT / "ppo_lightning", "ppo_lightning", ignore=features)
    script = """
import lightning, pathlib, sys, torch

# An editable install would find the deleted folders again.
sys.meta_path[:] = [one for one in sys.meta_path if "editable" not in repr(one).lower()]
import ppo_lightning
from ppo_lightning import PPOModule

def fit(folder, ckpt_path=None, **options):
    module = PPOModule(
        "CartPole-v1", preset=None, engine="torch", total_timesteps=256, n_steps=32, seed=0,
        n_epochs=2, evaluation={"every": 128, "n_episodes": 2},
    )
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, logger=False, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return module

whole = fit("whole")
fit("parts", max_epochs=1).save("half.ckpt")
fit("resumed", "half.ckpt").save("resumed.ckpt")
loaded = PPOModule.load_from_checkpoint("resumed.ckpt")
assert all(map(torch.equal, whole.parameters(), loaded.parameters()))
assert whole.evaluate() == loaded.evaluate()
assert loaded.predict([0, 0, 0, 0])[0] in (0, 1)
here = pathlib.Path.cwd()
ours = [one for name, one in sys.modules.items() if name.startswith("ppo_lightning")]
print(all(pathlib.Path(one.__file__).is_relative_to(here) for one in ours), "numba" in sys.modules)
"""
    assert output_of(python("-c", script)).endswith("True False\n")


def test_no_two_classes_share_a_name():
    trees = map(ast.parse, sources().values())
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def sources():
    return {
        str(path.relative_to(ROOT / "ppo_lightning")): path.read_text()
        for path in ROOT.glob("ppo_lightning/**/*.py")
    }


def test_only_the_top_layers_know_lightning():
    knowing = {
        name.split("/")[0]
        for name, code in sources().items()
        if re.search(r"from lightning\b", code)
    }
    assert knowing == {"cli", "module.py", "callbacks", "extensions"}


def test_others_private_names_stand_in_one_file_for_each_library():
    """A named tuple's `_replace` and `_asdict` are public."""

    def reaches_in(node):
        if isinstance(node, ast.ImportFrom):
            return "._" in f".{node.module}" or any(one.name[0] == "_" for one in node.names)
        is_private = isinstance(node, ast.Attribute) and re.match(
            "_(?!replace$|asdict$)[a-z]", node.attr
        )
        return is_private and ast.unparse(node.value) not in (
            "self",
            "cls",
            "super()",
            "module",
            "callback",
            # `os._exit` is documented.
            "os",
        )

    found = {
        name for name, code in sources().items() if any(map(reaches_in, ast.walk(ast.parse(code))))
    }
    # Gymnasium's `TimeLimit` shows its limit in no other way.
    assert found == {"torch_private.py", "callbacks/private.py", "envs/making/wrappers.py"}


def test_neither_importing_nor_running_leaves_a_trace_in_the_process():
    script = """
import gc, logging, os, random, signal, sys, warnings
import gymnasium, imageio_ffmpeg, lightning.pytorch.cli, numba, numpy, pygame, sympy, torch
import scipy.linalg, scipy.stats, threadpoolctl

def traces():
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    handlers = [signal.getsignal(number) for number in signal.Signals]
    drawn = random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist()
    lists = warnings.filters, sys.path, log.filters, logging.root.handlers, os.environ.items()
    return *map(list, lists), handlers, drawn, gc.get_freeze_count(), logging.root.manager.disable

torch.optim.Adam([torch.zeros(1)])
os.environ.pop("SDL_VIDEODRIVER")
before = traces()
from ppo_lightning.cli import main
assert traces() == before, "importing"
main("fit --model.env CartPole-v1 --model.total_timesteps 1 --model.evaluation.every 1".split())
main("record --ckpt_path runs/CartPole-v1_1/checkpoints/last.ckpt --output a.gif".split())
print([(a, b) for a, b in zip(before, traces()) if a != b] or "no trace")
"""
    assert output_of(python("-c", script)).endswith("no trace\n")
