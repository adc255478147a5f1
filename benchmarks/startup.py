"""Time the command's start beside the imports that it cannot do without."""

import statistics
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "ppo_lightning"]
LINES = {
    "import lightning, gymnasium, numba": [
        sys.executable,
        "-c",
        "import lightning, gymnasium, numba",
    ],
    "a fit of one rollout": [
        *COMMAND,
        "fit",
        "--model.env=CartPole-v1",
        "--model.total_timesteps=1",
    ],
    "fit --help": [*COMMAND, "fit", "--help"],
    "a refused setting": [*COMMAND, "fit", "--model.env=CartPole-v1", "--model.gamma=2"],
}


def seconds_for(line, folder):
    started = time.perf_counter()
    code = subprocess.run(line, cwd=folder, capture_output=True).returncode
    assert code == (2 if "--model.gamma=2" in line else 0), line
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # The first round fills the caches.
        _, *rounds = ([seconds_for(line, folder) for line in LINES.values()] for _ in range(4))
    for place, name in enumerate(LINES):
        seconds = statistics.median(times[place] for times in rounds)
        ratio = statistics.median(times[place] / times[0] for times in rounds)
        print(f"{name}: {seconds:.2f} s, {ratio:.2f} times the imports")
