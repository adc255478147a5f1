"""The slow imports, done once for all the processes that the tests fork."""

import gc

import scipy.linalg  # noqa: F401
from numba.core.registry import cpu_target

cpu_target.target_context.refresh()
gc.freeze()
