"""What runs in the subprocess of one environment. Nothing here imports PyTorch."""

import contextlib
import copy
import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from ppo_lightning.algorithm.randomness import OwnGenerators, own_the_process
from ppo_lightning.envs.single import Ending, Script, SingleEnv
from ppo_lightning.envs.spawning import end_with_the_parent, register
from ppo_lightning.envs.values import MASK_KEY, MASK_METHOD, read_reward, require_info


class Job(NamedTuple):
    """`seed` is for what `make` draws from the global generators."""

    make: Callable[[], gymnasium.Env]
    seed: int
    info_keys: Sequence[str]
    finds_masks: bool


class Failure(NamedTuple):
    """An exception, in parts that are sure to cross a pipe."""

    whole: bytes | None
    kind: bytes | None
    text: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        return cls(_if_it_pickles(error), _if_it_pickles(type(error)), str(error), trace)

    def rebuilt(self) -> BaseException:
        error = pickle.loads(self.whole) if self.whole else None
        if error is None or str(error) != self.text:
            # Its constructor may want other arguments than it passes on.
            kind = pickle.loads(self.kind) if self.kind else RuntimeError
            error = kind.__new__(kind)
            error.args = (self.text,)
        error.__cause__ = RuntimeError(f"In the environment's subprocess:\n{self.trace}")
        return error


def _if_it_pickles(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        pickle.loads(content := cloudpickle.dumps(value))
        return content
    return None


class _Served(SingleEnv):
    """Answers with all that the parent will want of a step, which saves further round trips."""

    def __init__(self, job: Job) -> None:
        own_the_process(job.seed)
        super().__init__(OwnGenerators(job.seed).call(job.make), job.info_keys)
        self._finds_masks = job.finds_masks
        self._mask_method = self.find(MASK_METHOD) if job.finds_masks else None

    def _mask_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """The rest of an info is not read, and may not pickle."""
        if self._mask_method:
            return {MASK_KEY: self._mask_method()}
        return {MASK_KEY: info[MASK_KEY]} if self._finds_masks and MASK_KEY in info else {}

    def start(self, seed: int, script: Script | None) -> tuple[Any, dict[str, Any]] | None:
        outcome = super().start(seed, script)
        return outcome and (outcome[0], self._mask_info(outcome[1]))

    def advance(self, action: Any, goes_on: bool) -> tuple[tuple[Any, ...], Ending | None]:
        observation, reward, terminated, truncated, info = self.stepper()(action)
        require_info(info)
        outcome = read_reward(reward), bool(terminated), bool(truncated)
        if not (terminated or truncated):
            return (observation, *outcome, self._mask_info(info)), None
        # The reset that follows may reuse the same array.
        final = copy.deepcopy(observation), *outcome, dict.fromkeys({MASK_KEY} & info.keys())
        report, restart = self.end_episode(info, goes_on)
        return final, Ending(report, restart and (restart[0], self._mask_info(restart[1])))


def serve(connection: Connection, job: Job | tuple[bytes, dict[str, bytes]]) -> None:
    """Each request is a method of `_Served` and its arguments. The first answer is unasked."""
    _stand_alone()
    try:
        env = _Served(job if isinstance(job, Job) else _unpickled(*job))
    except BaseException as error:
        connection.send_bytes(pickle.dumps(Failure.of(error)))
        return
    connection.send_bytes(pickle.dumps(None))
    method = ""
    while method != "close":
        request = connection.recv_bytes()
        try:
            method, args = pickle.loads(request)
            answer = getattr(env, method)(*args)
            content = pickle.dumps(answer) if method == "advance" else cloudpickle.dumps(answer)
        except BaseException as error:
            content = pickle.dumps(Failure.of(error))
        connection.send_bytes(content)


def _unpickled(job: bytes, specs: dict[str, bytes]) -> Job:
    """In a process that was not forked, and so has not run the parent's registrations."""
    register(specs)
    return pickle.loads(job)


def _stand_alone() -> None:
    # These reach the whole process group, and stopping is the parent's business.
    for name in {"SIGINT", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A daemon may have no children, and a simulator may want some.
    multiprocessing.current_process().daemon = False
    end_with_the_parent()
