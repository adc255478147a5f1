"""Finds the package that registers an environment id of the RL Zoo.

The Zoo imports many packages before it looks an id up. Here an id names its own, as `module:Id`.
"""

import importlib.util
import re
from typing import Any, NamedTuple

import gymnasium

_PACKAGES = {
    r"ALE/.*|\w+(NoFrameskip|Deterministic)-v[04]": "ale_py",
    r"(MiniGrid|BabyAI)-.*": "minigrid",
    r"\w+Bullet\w*Env-v\d+": "pybullet_envs_gymnasium",
    r"\w+NoVel-v\d+": "rl_zoo3.import_envs",
    r"Panda\w+-v\d+": "panda_gym",
    r"(highway|highway-fast|intersection|merge|parking|racetrack|roundabout)-v\d+": "highway_env",
}


class LocatedEnv(NamedTuple):
    """An RL Zoo environment as the `fit` command takes it: its id, package and keyword arguments.

    `missing` has a message for whatever the user must still install or name.
    """

    id: str
    package: str
    kwargs: dict[str, Any]
    missing: list[str]


def locate(env: str) -> LocatedEnv:
    """Resolve an RL Zoo environment id to a `module:Id` that the `fit` command can make.

    Atari ids that ale-py has dropped are replaced by their equivalents.
    """
    module, _, name = env.rpartition(":")
    package, kwargs, missing = _package_of(name), {}, []
    if old := re.fullmatch(r"(\w+)Deterministic(-v[04])", name):
        # ale-py has dropped these ids, which differed only by a fixed frame skip.
        name = f"{old[1]}NoFrameskip{old[2]}"
        kwargs["frameskip"] = 3 if old[1] == "SpaceInvaders" else 4
    if package and not module and not importlib.util.find_spec(package.partition(".")[0]):
        missing.append(f"{name} needs {package}, which is not installed.")
    elif not (package or module or name in gymnasium.registry):
        missing.append(
            f"Gymnasium has no {name}: set env to MODULE:{name}, with what registers it."
        )
    module = module or package
    return LocatedEnv(f"{module}:{name}" if module else name, package, kwargs, missing)


def _package_of(name: str) -> str:
    """Return the module that registers a known third-party environment id, or "" for any other."""
    for pattern, package in _PACKAGES.items():
        if re.fullmatch(pattern, name):
            return package
    # Only importing ale-py, which registers its ids, tells Pong-v4 from Ant-v4.
    if re.fullmatch(r"\w+-v[04]", name) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
        if "AtariEnv" in str(getattr(gymnasium.registry.get(name), "entry_point", "")):
            return "ale_py"
    return ""
