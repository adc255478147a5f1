import gc
import os
import random
import signal
from types import SimpleNamespace

import hypothesis
import pytest

from tests.support.heap import freeze_for_good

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
# Imports, compilers and exporters make many objects and little garbage.
gc.set_threshold(50_000)
# Each example is several whole runs, so shrinking a failure would take minutes.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
_SLOW = ("many_kills", "torchrun", "cannot_be_cached", "notebooks_run", "code_runs")


def pytest_collection_modifyitems(items):
    """The slow tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not any(word in item.name for word in _SLOW))


def pytest_collection_finish():
    # Imported here, so that PyTorch sees OMP_NUM_THREADS.
    from tests.support.plugins import search_only_once

    search_only_once()
    freeze_for_good()


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has its own folder and seed, and leaves no trace of Lightning in the process."""
    # Imported here, so that it sees OMP_NUM_THREADS.
    import torch

    from ppo_lightning.algorithm import seeds

    torch.default_generator.manual_seed(0)
    # A run without a seed draws one, and a test must not pass or fail by that draw.
    monkeypatch.setattr(seeds, "secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))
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


@pytest.fixture
def forked_workers(monkeypatch):
    """Those of `tune` and `compare` come from a server that has done the slow imports."""
    from ppo_lightning.tools.search import workers
    from tests.support.processes import start_the_server

    monkeypatch.setattr(workers, "_START_METHOD", start_the_server())


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused, and gives its message."""
    from tests.support.command import run

    def refusal(line):
        with pytest.raises(SystemExit) as stop:
            run(line)
        assert stop.value.code == 2
        return capsys.readouterr().err.rpartition("error: ")[2]

    return refusal
