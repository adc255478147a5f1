"""The slow imports, done once for all the processes that the tests fork."""

import importlib

from numba.core.registry import cpu_target

from tests.support.heap import freeze_for_good

for name in ("cli", "tools.search.runs", "fused.engine"):
    importlib.import_module(f"ppo_lightning.{name}")
# BLAS for the kernels, and what the first optimiser imports.
for name in ("scipy.linalg", "torch._dynamo"):
    importlib.import_module(name)
cpu_target.target_context.refresh()
freeze_for_good()
