"""Records a policy's episodes as an MP4 or a GIF, even on a machine with no screen."""

import contextlib
import ctypes.util
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.envs.making.recipe import naming
from ppo_lightning.envs.making.source import EnvSource
from ppo_lightning.envs.multi_agent import MultiAgentSetup
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import Evaluation, as_behaviour_policies, evaluate

# Browsers slow down a GIF that is any faster.
_GIF_FPS = 50


class _Camera:
    """Renders an environment's frames straight to a video file, so that none pile up in RAM."""

    def __init__(self, env: Any, path: Path) -> None:
        self.env, self._path, self._steps = env, path, 0
        self._writer: Any = None
        fps = getattr(env, "metadata", {}).get("render_fps") or 30
        self._every = -(-fps // _GIF_FPS) if path.suffix == ".gif" else 1
        self._fps = fps / self._every

    def watch(self, _: object, was_a_step: bool) -> None:
        """Capture a frame after a reset or a step, skipping steps if a GIF would be too fast."""
        self._steps += was_a_step
        if not was_a_step or self._steps % self._every == 0:
            self._capture_frame()

    def _capture_frame(self) -> None:
        """Render one frame and append it to the file, which the first frame opens."""
        import imageio.v2 as imageio

        frame = self.env.render()
        if not isinstance(frame, np.ndarray):
            raise PPOError(
                "render() gave no image; the environment must support render_mode='rgb_array'"
            )
        if self._writer is None:
            gif = {"duration": 1000 / self._fps, "loop": 0}
            movie = {"fps": self._fps, "macro_block_size": 2}
            options: Any = gif if self._path.suffix == ".gif" else movie
            self._writer = imageio.get_writer(self._path, **options)
        try:
            self._writer.append_data(frame)
        except OSError as error:
            raise PPOError(f"ffmpeg could not write the video in {self._path.parent}") from error

    def finish(self) -> None:
        """Close the video file, if it is open."""
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


@contextlib.contextmanager
def _recording(env: Any, path: Path) -> Iterator[_Camera]:
    """Yield a camera that records to a temporary file, which replaces `path` once it is complete.

    The encoders need to open a file of their own.
    """
    with tempfile.TemporaryDirectory() as folder:
        camera = _Camera(env, video := Path(folder, f"film{path.suffix}"))
        try:
            yield camera
            with replacing(path) as file:
                camera.finish()
                if path.suffix == ".mp4":
                    _require_playable(video)
                with video.open("rb") as whole:
                    shutil.copyfileobj(whole, file)
        finally:
            with contextlib.suppress(OSError):
                camera.finish()


def _require_playable(video: Path) -> None:
    """Raise if an MP4 file cannot be read back.

    ffmpeg runs in a process of its own, and nothing reports its failure at the end.
    """
    import imageio_ffmpeg

    try:
        imageio_ffmpeg.count_frames_and_secs(video)
    except RuntimeError as error:
        raise OSError(f"ffmpeg could not finish it in {video.parent}") from error


def record(
    policies: Sequence[Policy],
    multi_agent: MultiAgentSetup | None,
    source: EnvSource,
    path: Path,
    n_episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int | None = None,
    index: int = 0,
) -> Evaluation:
    """Record episodes as a video at `path`, and return their results.

    They are the episodes of an evaluation with this seed, each truncated at `max_steps` if given.
    """
    if path.suffix not in (".mp4", ".gif"):
        raise PPOError(f"Cannot record to {path}: the name must end in .mp4 or .gif.")
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("Recording", "video")
    env, cutoff = source.make_renderable("rgb_array", index), source.options.episode_cutoff
    with (
        _recording(env, path) as camera,
        contextlib.closing(
            source.drive(env, policies[0].layout, multi_agent, camera.watch)
        ) as envs,
        _offscreen(env),
        naming("Rendering", source.env),
        as_behaviour_policies(policies, seed, deterministic) as (ours, _),
    ):
        return evaluate(envs, ours, n_episodes, seed, cutoff, max_steps)


@contextlib.contextmanager
def _offscreen(env: gymnasium.Env) -> Iterator[None]:
    """Set the environment variables for rendering without a screen, for the block's duration."""
    added = {
        name: value for name, value in _headless_variables(env).items() if name not in os.environ
    }
    before = set(os.environ)
    os.environ.update(added)
    try:
        yield
    finally:
        # MuJoCo sets PYOPENGL_PLATFORM itself.
        for name in {*added, "PYOPENGL_PLATFORM"} - before:
            os.environ.pop(name, None)


def _headless_variables(env: gymnasium.Env) -> dict[str, str]:
    """Return the environment variables that rendering needs if there is no display.

    Without them, pygame complains, and MuJoCo's default rendering backend aborts.
    """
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
