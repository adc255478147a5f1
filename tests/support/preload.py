"""The slow imports, done once for all the processes that the tests fork."""

import gc

import scipy.linalg  # noqa: F401
from numba.core.registry import cpu_target

import ppo_lightning.cli
import ppo_lightning.search.runs
import ppo_lightning.learning.engines.fused.engine  # noqa: F401

cpu_target.target_context.refresh()
gc.freeze()
