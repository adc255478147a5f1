import gc
import os
import signal

import pytest

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    # W&B's system monitor.
    "WANDB_X_DISABLE_STATS": "true",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "OMP_NUM_THREADS": "1",
}


def pytest_collection_finish():
    # Each full collection would walk all of PyTorch's objects.
    gc.freeze()


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has its own working folder, and leaves no trace of Lightning in the process."""
    monkeypatch.chdir(tmp_path)
    environment, interrupt = dict(os.environ), signal.getsignal(signal.SIGINT)
    os.environ |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("DATA", "CACHE", "CONFIG")}
    yield
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, interrupt)


@pytest.fixture(params=["fused", "torch"])
def engine(request):
    return request.param
