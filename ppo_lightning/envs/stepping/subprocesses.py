"""Steps single-agent environments in subprocesses, which need not wait for each other.

The parent chooses actions for whichever workers are ready, and handles their results with the same
code as a local environment's. Where a step is quicker than a message, each worker gets a copy of
the actor and collects its share of the rollout by itself.
"""

import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer, UnusableValueError
from ppo_lightning.envs.stepping.local import LocalRunner
from ppo_lightning.envs.stepping.restarts import WorkerError
from ppo_lightning.envs.stepping.single import EpisodeEnd, EpisodeReplay, Origin
from ppo_lightning.envs.stepping.workers import EnvProxy, EnvWorker, arrivals, forks
from ppo_lightning.envs.values import MASK_KEY

# Workers run their own actors only for steps quicker than this. For a slower step, the messages
# cost less than the time and RAM of a worker's own kernels.
QUICK_STEP_SECONDS = 1e-3
# An actor slower than this waits that long again for more workers, to serve them in one batch.
_SLOW_ACTOR_SECONDS = 1e-3


class RemoteEnv(EnvProxy):
    """The main process's proxy for one single-agent environment that runs in a subprocess."""

    began_at: Origin | None = None

    def stepper(self) -> Callable[[Any], Any]:
        """Return a function that fetches the result of a step that the runner has requested.

        The function ignores its action, which `SubprocessRunner` has already sent to the worker.
        """

        def step(action: Any) -> Any:
            outcome, self._ending = self.ask("advance")
            return outcome

        return step

    def start(self, seed: int, replay: EpisodeReplay | None) -> tuple[Any, dict[str, Any]] | None:
        outcome, self.began_at = self.ask("begin", seed, replay)
        return outcome

    def end_episode(self, info: dict[str, Any], goes_on: bool) -> EpisodeEnd:
        """Return a finished episode's statistics and the result of the reset that followed.

        The subprocess has already sent both along with the episode's last step.
        """
        report, restart, failure, self.began_at = self._ending
        return EpisodeEnd(report, restart, failure and failure.rebuilt())

    def origin(self) -> Origin | None:
        return self.began_at

    def find(self, name: str) -> None:
        """Return None for any attribute, since only the action mask method is looked up this way.

        The subprocess calls that method itself, and sends the mask in the info.
        """


class SubprocessRunner(LocalRunner):
    """Steps single-agent environments in worker subprocesses, much like `SubprocVecEnv`."""

    def __init__(
        self, remotes: Sequence[RemoteEnv], layout: SpaceLayout, time_limit: int | None
    ) -> None:
        super().__init__(remotes, layout, time_limit, owned=True)
        self._remotes, self._is_quick = remotes, False
        self._envs_by_worker = {
            r.worker: range(r.neighbours[0], r.neighbours[-1] + 1) for r in remotes
        }

    def reset(
        self,
        seeds: list[int],
        capacity: int,
        device: torch.device,
        replays: Sequence[EpisodeReplay] = (),
    ) -> RolloutBuffer:
        starts = list(itertools.zip_longest(seeds, replays))
        for worker, envs in self._envs_by_worker.items():
            worker.send("begin", {env: starts[env] for env in envs})
        return super().reset(seeds, capacity, device, replays)

    def run(self, steps: RolloutBuffer, acting: ActionChooser, count: int) -> None:
        # Not with restarts: a worker that died would lose the steps that it had not handed over.
        if acting.portable and self._is_quick and not self.restarts.allowed:
            self._run_in_the_workers(steps, acting.portable, count)
            return
        began, workers = time.perf_counter(), len(self._envs_by_worker)
        super().run(steps, acting, count)
        seconds = (time.perf_counter() - began) * workers / (count * self.n_envs)
        # A spawned worker would have to import PyTorch.
        if acting.portable and forks() and workers <= (os.cpu_count() or 1):
            self._is_quick = seconds < QUICK_STEP_SECONDS

    def _ready_steps(
        self, steps: RolloutBuffer, acting: ActionChooser, count: int
    ) -> Iterator[tuple[int, range]]:
        """Send actions to the subprocesses that are free, and wait for their steps' results.

        As each one answers, yield the index of its step and the range of its environments.
        """
        decode, shares = self.layout.actions.row_decoder(steps.env_actions), self._envs_by_worker
        times, due, busy = dict.fromkeys(shares, 0), list(shares), list[EnvWorker]()
        while True:
            active = {w: [env for env in shares[w] if not steps.idle[env]] for w in due}
            due = [worker for worker in due if times[worker] < count and active[worker]]
            began = time.perf_counter()
            if due and not acting.choose(
                times[due[0]] if acting.in_step else self._step_indices(due, times)
            ):
                for worker, envs in shares.items():
                    for env in envs:
                        steps.retire(env, times[worker] + 1)
                raise UnusableValueError
            seconds = time.perf_counter() - began
            for worker in due:
                row, goes_on = times[worker] * self.n_envs, times[worker] < steps.closes_at
                worker.send(
                    "advance", {env: (decode(row + env), goes_on) for env in active[worker]}
                )
            if not (busy := busy + due):
                return
            linger = math.inf if acting.in_step else seconds * (seconds > _SLOW_ACTOR_SECONDS)
            for worker in (due := arrivals(busy, linger)):
                busy.remove(worker)
                yield times[worker], shares[worker]
                times[worker] += 1

    def _step_indices(self, due: Sequence[EnvWorker], times: dict[EnvWorker, int]) -> np.ndarray:
        """Return the rollout step for which each environment needs an action, or -1 for none.

        Only the environments of the `due` subprocesses, which are ready to step, need one.
        """
        when = np.full(self.n_envs, -1)
        for worker in due:
            when[self._envs_by_worker[worker].start : self._envs_by_worker[worker].stop] = times[
                worker
            ]
        return when

    def _run_in_the_workers(
        self, steps: RolloutBuffer, portable: Callable[..., Any], count: int
    ) -> None:
        """Have each subprocess collect `count` steps with a copy of the actor, and merge them."""
        for worker, envs in self._envs_by_worker.items():
            task = functools.partial(_collect_in_worker, steps.part(envs, 0), portable(envs), count)
            worker.send("play", {envs.start: (task,)})
        waiting, is_usable = list(self._envs_by_worker), True
        while waiting:
            for worker in arrivals(waiting):
                waiting.remove(worker)
                envs = self._envs_by_worker[worker]
                try:
                    part, origins, was_usable = self._remotes[envs.start].ask("play")
                except WorkerError as error:
                    self.restarts.give_up(f"a step of environment {worker.at_work}", error)
                is_usable &= was_usable
                steps.absorb(part)
                for env, origin in zip(envs, origins, strict=True):
                    self._remotes[env].began_at = origin
        if not is_usable:
            raise UnusableValueError


def _collect_in_worker(
    start: RolloutBuffer,
    actor: Callable[[RolloutBuffer], ActionChooser],
    count: int,
    sub_envs: list[Any],
) -> Any:
    """Collect `count` steps of a subprocess's environments there, going on from the buffer `start`.

    Return the filled buffer, the seed or random number generator states that began each episode in
    progress, and whether the actor could choose every action.
    """
    steps, is_usable = start.part(range(start.n_envs), count), True
    envs = LocalRunner(sub_envs, steps.layout, None, owned=False)
    for env in range(envs.n_envs if steps.has_own_masks else 0):
        envs.look_for_masks(env, {MASK_KEY: None})
    try:
        envs.run(steps, actor(steps), count)
    except UnusableValueError:
        is_usable = False
        for env in range(envs.n_envs):
            steps.retire(env, steps.length + 1)
    # Many small arrays are slow to pickle.
    steps.finals()
    return steps, [sub_env.origin() for sub_env in sub_envs], is_usable
