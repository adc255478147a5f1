"""Imports run one way, and the package keeps to itself."""

import ast
import re

from tests.support.processes import output_of, python
from tests.support.running import ROOT

LAYERS = [
    {"__main__", "__init__"},
    {"cli"},
    {"search"},
    {"launch"},
    {"plots"},
    {"module"},
    {"lightning"},
    {"run"},
    {"files"},
    {"learning"},
    {"graph"},
    {"kernels"},
    {"rollout"},
    {"policy"},
    {"envs"},
    {"algorithm"},
    {"settings"},
    {"torch_private"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_no_module_imports_from_a_layer_above():
    imports = [
        (path.relative_to(ROOT).parts[1].removesuffix(".py"), target)
        for path in ROOT.glob("ppo_lightning/**/*.py")
        for target in re.findall(r"from ppo_lightning(?:\.| import )(\w+)", path.read_text())
    ]
    assert ("module", "lightning") in imports
    assert {
        (source, target) for source, target in imports if DEPTH[target] < DEPTH[source]
    } == set()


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
    assert knowing == {"cli", "launch", "module.py", "lightning"}


def test_others_private_names_stand_in_one_file_for_each_library():
    """A named tuple's `_replace` is public."""

    def reaches_in(node):
        if isinstance(node, ast.ImportFrom):
            return "._" in f".{node.module}" or any(one.name[0] == "_" for one in node.names)
        is_private = isinstance(node, ast.Attribute) and re.match("_(?!replace$)[a-z]", node.attr)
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
