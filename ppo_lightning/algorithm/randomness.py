"""The process's global generators, borrowed for a while and left as they were."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

_CPU = torch.device("cpu")
# Two threads that borrowed them at once would draw from each other's seeds.
_BORROWING = threading.RLock()


@contextlib.contextmanager
def seeded_torch(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """PyTorch's generators, for the CPU and for `device`, follow `seed`."""
    devices = [] if device.type == "cpu" else [device]
    with _BORROWING, torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextlib.contextmanager
def seeded_globals(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """So do NumPy's and Python's: a user's code may draw from any of them."""
    with seeded_torch(seed, device):
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
