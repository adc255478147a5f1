"""One subprocess for each environment, through Gymnasium's `AsyncVectorEnv`."""

import copy
import functools
import multiprocessing.connection
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from ppo_lightning.envs.contract import unpack_reset
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.masks import MASK_METHOD
from ppo_lightning.envs.observations import MASK_KEY
from ppo_lightning.envs.replay import Replayable, Script
from ppo_lightning.envs.steps import Steps
from ppo_lightning.envs.vector import VectorEnvs
from ppo_lightning.errors import PPOError


class _Worker(Replayable):
    """Sends its mask along with each observation, which saves a second round trip."""

    def __init__(self, make: Callable[[], gymnasium.Env], finds_masks: bool, parent: int) -> None:
        if os.getpid() != parent:
            # Ctrl-C reaches the whole process group, and stopping is the parent's business.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        super().__init__(make())
        self._mask = self.find(MASK_METHOD) if finds_masks else None

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, MASK_KEY: self._mask()} if self._mask else info

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = unpack_reset(super().reset(seed=seed))
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            # The reset that follows may reuse the same array, or the same dict.
            return copy.deepcopy(observation), reward, terminated, truncated, dict(info)
        return observation, reward, terminated, truncated, self._with_mask(info)


class SubprocessEnvs(VectorEnvs):
    _env: AsyncVectorEnv

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        n_envs: int,
        layout: Layout,
        info_keys: Sequence[str],
        time_limit: int | None,
    ) -> None:
        worker = functools.partial(_Worker, make, layout.finds_masks, os.getpid())
        env = AsyncVectorEnv([worker] * n_envs, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
        super().__init__(env, layout, info_keys, time_limit, owned=True)
        self._mid_call = False

    def _reset_all(self, seeds: list[int]) -> Any:
        return self._exchange(lambda: self._env.reset(seed=[*seeds]))

    def _step(self, steps: Steps, t: int) -> None:
        self._exchange(functools.partial(super()._step, steps, t))

    def _exchange(self, call: Callable[[], Any]) -> Any:
        self._mid_call = True
        try:
            outcome = call()
        except (EOFError, ConnectionError):
            if not (dead := self._dead_workers()):
                raise
            code = self._env.processes[dead[0]].exitcode
            raise PPOError(
                f"the subprocess of environment {dead[0]} died (exit code {code})"
            ) from None
        self._mid_call = False
        return outcome

    def _dead_workers(self) -> list[int]:
        """Those that vanished. Gymnasium drops the pipe of one that reported an exception."""
        processes = self._env.processes
        ended = multiprocessing.connection.wait([p.sentinel for p in processes], timeout=5)
        for process in processes:
            if process.sentinel in ended:
                # Its pipes close a moment before it has an exit code.
                process.join()
        dead = [env for env, process in enumerate(processes) if not process.is_alive()]
        return [env for env in dead if self._env.parent_pipes[env] is not None]

    def _culprit(self) -> str:
        failed = [env for env, pipe in enumerate(self._env.parent_pipes) if pipe is None]
        return f"environment {failed[0]}" if failed else super()._culprit()

    def _mask_method(self) -> None:
        return None

    def origins(self) -> list[Any]:
        return list(self._exchange(lambda: self._env.get_attr("origin")))

    def replay_on_reset(self, scripts: Sequence[Script]) -> bool:
        self._exchange(lambda: self._env.set_attr("script", list(scripts)))
        return True

    def close(self) -> None:
        if self._mid_call or not all(process.is_alive() for process in self._env.processes):
            # Gymnasium's close would wait on the broken exchange, and leave the others running.
            for process in self._env.processes:
                process.kill()
                process.join()
            self._env.closed = True
        self._env.close()
