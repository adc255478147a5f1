"""Describes where an exported policy came from, for the file to say."""

from importlib.metadata import version
from typing import TypeAlias

from ppo_lightning.run.live import LiveRun

Origin: TypeAlias = dict[str, str | int]
# C99 promises string literals of only 4,095 characters.
_LONGEST_TEXT = 200


def origin_of(run: LiveRun) -> Origin:
    """Return the run's name, id, environment, seed and step, and the version of this library.

    The name is that of the run's folder, or else is made of the environment and the seed. The id
    is the one in the run's checkpoints, and is empty if it saved none.
    """
    env = run.plain_settings()["env"]
    env = env if isinstance(env, str) else "unnamed"
    return {
        "run": _printable(run.name or f"{env}, seed {run.state.seed}"),
        "run_id": _printable(str(run.run_id or "")),
        "env": _printable(env),
        "seed": int(run.state.seed),
        "step": int(run.state.env_steps),
        "version": version("ppo-lightning"),
    }


def _printable(text: str) -> str:
    """Return `text` at a length that every format holds, and as valid UTF-8, unlike some paths."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
