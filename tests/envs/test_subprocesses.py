"""Whatever trains in this process trains the same in subprocesses, forked or spawned."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.envs import Counter, Tamper
from tests.support.processes import PATIENCE, Child, in_new_process, output_of, python
from tests.support.running import fit, small, weights

ASYNC = {"env_options": {"vectorization": "async"}}


class Chatty(Counter):
    def step(self, action):
        junk = {"contacts": np.zeros(self.np_random.integers(9)), "lock": threading.Lock()}
        return *super().step(action)[:4], junk


class Parent(Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            (child := multiprocessing.Process(target=int)).start()
            child.join()
        return super().reset(seed=seed)


def train(env, **settings):
    return weights(fit(small(env, n_envs=2, **settings))).tolist()


@pytest.mark.parametrize("env", [Chatty, Parent])
def test_an_odd_info_or_a_child_process_changes_nothing(env):
    assert train(env, **ASYNC) == train(env)


def train_in_a_pool():
    with multiprocessing.Pool(1) as pool:
        return pool.apply(train, [Counter], ASYNC)


def test_a_run_inside_a_pools_worker_trains():
    assert in_new_process(train_in_a_pool) == train(Counter)


class TwoPartError(Exception):
    def __init__(self, joint, torque):
        super().__init__(f"joint {joint} broke at {torque}")


class LockedError(Exception):
    def __init__(self):
        super().__init__("joint 1 broke at 2")
        self.lock = threading.Lock()


def fail_with(kind):
    def change(_):
        raise LockedError() if kind is LockedError else TwoPartError(1, 2)

    try:
        fit(small(lambda: Tamper(Counter(), 3, change), n_envs=1, **ASYNC))
    except Exception as error:
        return type(error), str(error), error.__notes__, "in change" in str(error.__cause__)


@pytest.mark.parametrize("kind", [TwoPartError, LockedError])
def test_an_exception_that_does_not_pickle_arrives_as_itself(kind):
    notes = [
        "Raised at step 3 of environment 0. To go on with a new one, set env_options.max_restarts."
    ]
    assert in_new_process(fail_with, kind) == (kind, "joint 1 broke at 2", notes, True)


SCRIPT = """
import multiprocessing, os, sys, time
import gymnasium, lightning, numpy as np
from tests.support.running import fit, small, weights

class Mine(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.random.random(1), {}
    def step(self, action):
        time.sleep(os.urandom(1)[0] / 2e5)
        return np.random.random(1), float(action), np.random.random() < 0.2, False, {}
    def has_torch(self):
        return "torch" in sys.modules

class Look(lightning.Callback):
    def on_train_end(self, trainer, module):
        print("torch:", module.envs.call("has_torch"))

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    gymnasium.register("Mine-v0", Mine)
    gymnasium.register("Named-v0", "__main__:Mine")
    here = weights(fit(small("Mine-v0", n_envs=2, engine="fused")))
    for env, workers in (("Mine-v0", None), (lambda: gymnasium.make("Named-v0"), 1)):
        options = {"vectorization": "async", "n_workers": workers}
        module = small(env, n_envs=2, engine="fused", env_options=options)
        print("same:", weights(fit(module, Look())).equal(here))
"""


def test_spawned_workers_know_the_main_scripts_ids_and_import_no_torch():
    Path("script.py").write_text(SCRIPT)
    output = output_of(python("script.py"))
    assert output.count("torch: (False, False)") == output.count("same: True") == 2


def hang(_):
    Path(f"{os.getpid()}.hung").touch()
    time.sleep(PATIENCE)


def train_until_hung():
    train(lambda: Tamper(Counter(), 3, hang), **ASYNC)


def test_hung_workers_die_with_their_parent():
    parent = Child(train_until_hung)
    while len(files := list(Path().glob("*.hung"))) < 2:
        assert parent.process.is_alive()
        time.sleep(0.01)
    workers = [psutil.Process(int(file.stem)) for file in files]
    os.kill(parent.process.pid, signal.SIGKILL)

    def is_alive(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while (alive := [*filter(is_alive, workers)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in alive:
        worker.kill()
    assert not alive


FORK_SERVER = """
import multiprocessing, os, sys
from ppo_lightning import PPOModule

multiprocessing.set_start_method("forkserver")
for number in "12":
    os.mkdir(number)
    os.chdir(number)
    sys.path.insert(0, os.getcwd())
    os.environ["REWARD"] = number
    with open(f"paid{number}.py", "w") as file:
        file.write(SOURCE)
    module = PPOModule(f"paid{number}:Paid", env_options={"vectorization": "async"})
    print("return:", module.evaluate(1).mean_return)
"""
PAID = """
import os, gymnasium

REWARD = int(os.environ["REWARD"])

class Paid(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, REWARD + 10 * int(os.getcwd()[-1]), True, False, {}
"""


def test_under_a_fork_server_workers_get_the_current_variables_folder_and_path():
    output = output_of(python("-c", FORK_SERVER.replace("SOURCE", repr(PAID))))
    assert "return: 11.0" in output and "return: 22.0" in output
