"""One subprocess for each environment. All that they return goes the way of a local one's.

Gymnasium's `AsyncVectorEnv` batches every info, loses exceptions that do not pickle, shares the
global generators' states between forked workers, and imports the main script in spawned ones.
"""

import contextlib
import itertools
import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import gymnasium
import psutil
import torch

from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.local import LocalEnvs
from ppo_lightning.envs.single import Ending, Origin, Script
from ppo_lightning.envs.spawning import pickled_registry, starting_a_process
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.values import raise_at
from ppo_lightning.envs.worker import Failure, Job, serve
from ppo_lightning.errors import PPOError

_CLOSING_SECONDS = 10


class RemoteEnv:
    """A `SingleEnv` in a subprocess. A request that is sent ahead lets them all work at once."""

    def __init__(self, job: Job | tuple[bytes, dict[str, bytes]]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(target=serve, args=(theirs, job), daemon=True)
        with starting_a_process(spawns=not _forks()):
            self._process.start()
        theirs.close()
        self._owes_an_answer = True

    def send(self, method: str, *args: Any) -> None:
        dumps = pickle.dumps if method == "advance" else cloudpickle.dumps
        request, self._owes_an_answer = dumps((method, args)), True
        # If it has died, `receive` will say so.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(request)

    def receive(self) -> Any:
        try:
            # A child of the environment's may hold the pipe open after the worker has died.
            while not self._connection.poll(1):
                if not self._process.is_alive():
                    raise EOFError
            answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(_CLOSING_SECONDS)
            raise PPOError(f"its subprocess died (exit code {self._process.exitcode})") from None
        self._owes_an_answer = False
        if isinstance(answer, Failure):
            raise answer.rebuilt()
        return answer

    def _ask(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def stepper(self) -> Callable[[Any], Any]:
        def collect_step(action: Any) -> Any:
            outcome, self._ending = self.receive()
            return outcome

        return collect_step

    def start(self, seed: int, script: Script | None) -> tuple[Any, dict[str, Any]] | None:
        return self.receive()

    def end_episode(self, info: dict[str, Any], goes_on: bool) -> Ending:
        return self._ending

    def origin(self) -> Origin | None:
        return self._ask("origin")

    def find(self, name: str) -> None:
        """What the mask's method returns comes in the info."""

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._ask("call", name, args, kwargs)

    def assign(self, name: str, value: Any) -> None:
        self._ask("assign", name, value)

    def attributes(self) -> dict[str, Any]:
        return self._ask("attributes")

    def close(self) -> None:
        """One that is still at work may never finish."""
        if not self._owes_an_answer:
            self.send("close")
            self._process.join(_CLOSING_SECONDS)
        if self._process.is_alive():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
            self._process.join()
        self._connection.close()


def _forks() -> bool:
    method = multiprocessing.get_start_method(allow_none=True)
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


class SubprocessEnvs(LocalEnvs):
    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        seeds: Sequence[int],
        layout: Layout,
        info_keys: Sequence[str],
        time_limit: int | None,
    ) -> None:
        jobs: list[Any] = [Job(make, seed, info_keys, layout.finds_masks) for seed in seeds]
        if not _forks():
            try:
                specs = pickled_registry()
                jobs = [(cloudpickle.dumps(job), specs) for job in jobs]
            except (pickle.PicklingError, TypeError) as error:
                raise PPOError(f"env cannot be sent to a subprocess: {error}.") from error
        self._remotes: list[RemoteEnv] = []
        with contextlib.ExitStack() as on_failure:
            for job in jobs:
                self._remotes.append(remote := RemoteEnv(job))
                on_failure.callback(remote.close)
            for number, remote in enumerate(self._remotes):
                try:
                    remote.receive()
                except (Exception, SystemExit) as error:
                    raise_at(f"the making of environment {number}", error)
            on_failure.pop_all()
        super().__init__(self._remotes, layout, time_limit, owned=True)

    def reset(
        self, seeds: list[int], capacity: int, device: torch.device, scripts: Sequence[Script] = ()
    ) -> Steps:
        for remote, seed, script in itertools.zip_longest(self._remotes, seeds, scripts):
            remote.send("start", seed, script)
        return super().reset(seeds, capacity, device, scripts)

    def _abandon_starts(self, first: int) -> None:
        for remote in self._remotes[first:]:
            remote.receive()

    def run(self, steps: Steps, ticks: Iterable[int]) -> None:
        decode = self.layout.actions.row_decoder(steps.commands)

        def sent_ahead() -> Iterator[int]:
            for t in ticks:
                for env, remote in enumerate(self._remotes):
                    if not steps.idle[env]:
                        remote.send("advance", decode(t * self.n_envs + env), t < steps.closes_at)
                yield t

        super().run(steps, sent_ahead())
