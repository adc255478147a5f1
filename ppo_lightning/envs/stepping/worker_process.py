"""Holds the code that runs in an environment subprocess. Nothing here imports PyTorch."""

import contextlib
import copy
import gc
import multiprocessing
import pickle
import signal
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from ppo_lightning.algorithm.randomness import reseed_after_fork
from ppo_lightning.envs.making.probing import EnvDescription, examine
from ppo_lightning.envs.making.recipe import EnvRecipe
from ppo_lightning.envs.stepping.restarts import SharedWorkerError
from ppo_lightning.envs.stepping.single import EpisodeReplay, SingleEnv
from ppo_lightning.envs.stepping.spawning import end_with_the_parent, register
from ppo_lightning.envs.values import (
    MASK_KEY,
    MASK_METHOD,
    explain_unpacking,
    read_numbers,
    read_reward,
    require_info,
)
from ppo_lightning.errors import same_environment

# A worker's heartbeat, as three numbers in shared memory: the environment being called, the start
# time of a step or reset, and the start time of any call. A time of 0 means that none is running.
Pulse = Any


class WorkerException(NamedTuple):
    """An exception from a subprocess, in parts that can always be sent through a pipe.

    `whole` is the pickled exception and `kind` its pickled class. Each is None if it does not
    pickle.
    """

    whole: bytes | None
    kind: bytes | None
    text: str
    trace: str
    notes: list[str]

    @classmethod
    def of(cls, error: BaseException) -> "WorkerException":
        """Capture `error`, with its traceback and notes, for sending to the parent."""
        trace = "".join(traceback.format_exception(error))
        whole, kind = _if_it_pickles(error), _if_it_pickles(type(error))
        return cls(whole, kind, str(error), trace, getattr(error, "__notes__", []))

    def rebuilt(self) -> BaseException:
        """Return the original exception, with the subprocess's traceback as its cause."""
        error = pickle.loads(self.whole) if self.whole else None
        if error is None or str(error) != self.text:
            # Its constructor may want other arguments than it passes on.
            kind = pickle.loads(self.kind) if self.kind else RuntimeError
            error = kind.__new__(kind)
            error.args, error.__notes__ = (self.text,), self.notes
        error.__cause__ = RuntimeError(f"In the environment's subprocess:\n{self.trace}")
        return error


def _if_it_pickles(value: object) -> bytes | None:
    """Return `value` pickled, or None if it cannot be both pickled and unpickled."""
    with contextlib.suppress(Exception):
        pickle.loads(content := cloudpickle.dumps(value))
        return content
    return None


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a subprocess, and return its result, or its exception in sendable form."""
    try:
        return function(*args)
    except BaseException as error:
        return WorkerException.of(explain_unpacking(error))


def unpacked(answer: Any) -> Any:
    """Return a result sent by an environment subprocess, or raise it if it is an exception."""
    if isinstance(answer, WorkerException | BaseException):
        raise answer.rebuilt() if isinstance(answer, WorkerException) else answer
    return answer


class WorkerEnv(SingleEnv):
    """Wraps an environment inside a subprocess, and answers the main process's requests for it.

    Each answer holds all that the parent needs of a step, which saves further round trips.
    """

    def __init__(
        self,
        info_keys: Sequence[str],
        cutoff: int | None,
        finds_masks: bool,
        step_keys: Sequence[str],
        env: gymnasium.Env,
        pulse: Pulse,
        number: int,
    ) -> None:
        super().__init__(env, info_keys, cutoff)
        self._finds_masks, self._pulse, self._number = finds_masks, pulse, number
        self._step_keys = step_keys
        self._mask_method = self.find(MASK_METHOD) if finds_masks else None

    def stepper(self) -> Callable[[Any], Any]:
        bare, pulse, number = super().stepper(), self._pulse, self._number

        def step(action: Any) -> Any:
            pulse[0], pulse[1] = number, time.monotonic()
            return bare(action)

        return step

    def _reset(self, seed: int | None) -> tuple[tuple[Any, dict[str, Any]], bool]:
        self._pulse[1] = time.monotonic()
        return super()._reset(seed)

    def _slim(self, outcome: Any) -> Any:
        """Return an (observation, info) pair whose info holds only the action mask, if any.

        The rest of an info is not read, and may not pickle.
        """
        observation, info = outcome
        if self._mask_method:
            return observation, {MASK_KEY: self._mask_method()}
        has_mask = self._finds_masks and MASK_KEY in info
        return observation, {MASK_KEY: info[MASK_KEY]} if has_mask else {}

    def begin(self, seed: int, replay: EpisodeReplay | None) -> tuple[Any, Any]:
        """Start or replay an episode, and return its (observation, info) pair and its origin.

        The origin is the seed or random number generator states from which the episode can be
        replayed.
        """
        outcome = self.start(seed, replay)
        return outcome and self._slim(outcome), self.origin()

    def advance(self, action: Any, goes_on: bool) -> tuple[tuple[Any, ...], Any]:
        """Take a step in a subprocess, and return its five values and how the episode ended.

        The second is None unless the step ended an episode. It then holds the episode's statistics,
        the next reset's result, any error from that reset, and the seed or random number generator
        states that began the episode now in progress.
        """
        observation, reward, terminated, truncated, info = self.stepper()(action)
        require_info(info)
        outcome = read_reward(reward), bool(terminated), bool(truncated)
        numbers = read_numbers(info, self._step_keys)
        if not (terminated or truncated):
            return (observation, *outcome, self._slim((None, info))[1] | numbers), None
        # The reset that follows may reuse the same array.
        final = (
            copy.deepcopy(observation),
            *outcome,
            dict.fromkeys({MASK_KEY} & info.keys()) | numbers,
        )
        report, restart, error = self.end_episode(info, goes_on)
        ending = report, restart and self._slim(restart), error and WorkerException.of(error)
        return final, (*ending, self.origin())


class _WorkerServer:
    """Holds a subprocess's environments, and carries out the parent's requests on them.

    A request is a method's name, and a mapping from environments' numbers to its arguments.
    """

    def __init__(self, recipe: EnvRecipe, pulse: Pulse) -> None:
        self._recipe, self._pulse = recipe, memoryview(pulse).cast("B").cast("d")
        self._made, self._served = dict[int, Any](), dict[int, Any]()

    def answer(self, method: str, calls: Mapping[int, Sequence[Any]]) -> dict[int, Any]:
        """Call the method that the parent process asked for, on each environment in `calls`.

        Return each environment's result or exception.
        """
        answers, pulse = {}, self._pulse
        for number, args in calls.items():
            pulse[1], pulse[2], pulse[0] = 0, time.monotonic(), number
            if method in ("make", "examine", "drive", "play", "close"):
                answers[number] = attempt(getattr(self, method), number, *args)
            elif number in self._served:
                answers[number] = attempt(getattr(self._served[number], method), *args)
            else:
                answers[number] = SharedWorkerError()
        pulse[1] = pulse[2] = 0
        return answers

    def make(self, number: int, index: int, seed: int) -> bool:
        """Make or recreate an environment, and return whether that drew global random numbers.

        If it did, the environment may depend on the seed with which it was made.
        """
        with contextlib.suppress(Exception):
            self.close(number)
        env, has_drawn = self._recipe.make(index, seed)
        if any(env.unwrapped is other.unwrapped for other in self._made.values()):
            raise same_environment(self._recipe.setting)
        self._made[number] = env
        return has_drawn

    def examine(self, number: int, central: bool) -> EnvDescription:
        return examine(self._made[number], self._recipe, central)

    def drive(self, number: int, served: Callable[..., Any]) -> None:
        """Wrap a subprocess's environment in the object that answers requests to step or reset it.

        `served` is the factory of that object.
        """
        self._served[number] = served(self._made[number], self._pulse, number)

    def play(self, _: int, task: Callable[[list[Any]], Any]) -> Any:
        """Run `task` on the list of all this worker's environments, and return its result."""
        return task([self._served[number] for number in sorted(self._served)])

    def close(self, number: int) -> None:
        self._served.pop(number, None)
        if number in self._made:
            self._made.pop(number).close()


def serve(connection: Connection, pulse: Pulse, recipe: Any, seed: int) -> None:
    """Run an environment subprocess's main loop, which answers requests until one says "close".

    `recipe` says how to make the environments. A process that was not forked gets it pickled, with
    the parent's Gymnasium registry.
    """
    _set_up_process()
    reseed_after_fork(seed)
    server, method = None, ""
    while method != "close":
        request = connection.recv_bytes()
        try:
            server = server or _WorkerServer(_unpickled(recipe), pulse)
            method, calls = pickle.loads(request)
            dumps = pickle.dumps if method in ("advance", "play") else cloudpickle.dumps
            content = dumps(server.answer(method, calls))
        except BaseException as error:
            content = pickle.dumps(WorkerException.of(error))
        connection.send_bytes(content)


def _unpickled(recipe: EnvRecipe | tuple[bytes, dict[str, bytes]]) -> EnvRecipe:
    """Return the recipe from which a subprocess makes environments, unpickling it if need be.

    A pickled one comes with the parent's Gymnasium registry, which is registered first.
    """
    if isinstance(recipe, EnvRecipe):
        return recipe
    register(recipe[1])
    return pickle.loads(recipe[0])


def _set_up_process() -> None:
    """Set up a worker's signals, allow it child processes, and make it exit with its parent."""
    # Collecting the parent's garbage would run finalisers of threads that a fork does not have.
    gc.freeze()
    gc.enable()
    # These signals reach the whole process group, and the parent decides when to stop.
    for name in {"SIGINT", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A daemon may have no children, and a simulator may want some.
    multiprocessing.current_process().daemon = False
    end_with_the_parent()
