"""Imports run one way."""

import re

from tests.support.running import ROOT

LAYERS = [
    {"__main__", "__init__"},
    {"cli"},
    {"cli_arguments", "plots"},
    {"module"},
    {"training"},
    {"engines"},
    {"rollout"},
    {"policy"},
    {"envs"},
    {"algorithm"},
    {"config"},
    {"references"},
    {"validation"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_no_module_imports_from_a_layer_above():
    imports = [
        (path.relative_to(ROOT).parts[1].removesuffix(".py"), target)
        for path in ROOT.glob("ppo_lightning/**/*.py")
        for target in re.findall(r"(?:from|import) ppo_lightning\.(\w+)", path.read_text())
    ]
    assert ("module", "training") in imports
    assert {
        (source, target) for source, target in imports if DEPTH[target] < DEPTH[source]
    } == set()
