"""A policy's episodes as an MP4 or a GIF, on a machine with no screen too."""

import contextlib
import ctypes.util
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from ppo_lightning.envs.local import LocalEnvs
from ppo_lightning.envs.making import naming, time_limit_of
from ppo_lightning.envs.single import SingleEnv
from ppo_lightning.envs.source import EnvSource
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import Evaluation, evaluate

# Browsers slow down a GIF that is any faster.
_GIF_FPS = 50


class _Camera(gymnasium.Wrapper):
    """Sends each frame straight to the file, so that a long episode costs no memory."""

    def __init__(self, env: gymnasium.Env, path: Path) -> None:
        super().__init__(env)
        self._path, self._steps = path, 0
        self._writer: Any = None
        fps = env.metadata.get("render_fps") or 30
        self._every = -(-fps // _GIF_FPS) if path.suffix == ".gif" else 1
        self._fps = fps / self._every

    def reset(self, **kwargs: Any) -> Any:
        outcome = self.env.reset(**kwargs)
        self._shoot()
        return outcome

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._steps += 1
        if self._steps % self._every == 0:
            self._shoot()
        return outcome

    def _shoot(self) -> None:
        import imageio.v2 as imageio

        frame = self.env.render()
        if not isinstance(frame, np.ndarray):
            raise PPOError(
                "render() gave no image; the environment must support render_mode='rgb_array'"
            )
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            gif = {"duration": 1000 / self._fps, "loop": 0}
            movie = {"fps": self._fps, "macro_block_size": 2}
            options: Any = gif if self._path.suffix == ".gif" else movie
            self._writer = imageio.get_writer(self._path, **options)
        self._writer.append_data(frame)

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.close()


def record(
    policy: Policy,
    source: EnvSource,
    path: Path,
    n_episodes: int,
    seed: int,
    max_steps: int | None = None,
) -> Evaluation:
    """The same episodes as an evaluation with this seed, each cut at `max_steps` if given."""
    if path.suffix not in (".mp4", ".gif"):
        raise PPOError(f"Cannot record to {path}: the name must end in .mp4 or .gif.")
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("Recording", "video")
    env = source.make_renderable()
    camera = _Camera(env, path)
    envs = LocalEnvs(
        [SingleEnv(camera, ())], policy.layout, time_limit_of(env), owned=not source.is_instance
    )
    try:
        with _offscreen(env), naming("Rendering", source.env):
            return evaluate(
                policy, envs, n_episodes, seed, True, source.options.episode_cutoff, max_steps
            )
    finally:
        camera.finish()
        envs.close()


@contextlib.contextmanager
def _offscreen(env: gymnasium.Env) -> Iterator[None]:
    added = {name: value for name, value in _screenless(env).items() if name not in os.environ}
    before = set(os.environ)
    os.environ.update(added)
    try:
        yield
    finally:
        # MuJoCo sets the last itself.
        for name in {*added, "PYOPENGL_PLATFORM"} - before:
            os.environ.pop(name, None)


def _screenless(env: gymnasium.Env) -> dict[str, str]:
    """Without a display, pygame complains, and MuJoCo's default way of drawing aborts."""
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if has_screen:
        return {}
    variables = {"SDL_VIDEODRIVER": "dummy"}
    if not hasattr(env.unwrapped, "mujoco_renderer") or "MUJOCO_GL" in os.environ:
        return variables
    backends = [name.lower() for name in ("OSMesa", "EGL") if ctypes.util.find_library(name)]
    if not backends:
        raise PPOError(
            "MuJoCo needs OSMesa or EGL to draw without a screen. On Debian or Ubuntu: "
            "apt-get install libosmesa6"
        )
    return variables | {"MUJOCO_GL": backends[0]}
