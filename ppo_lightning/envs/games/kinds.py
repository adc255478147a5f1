"""Tell PettingZoo's environments from others, without importing it."""

import sys
from typing import Any


def is_game(env: Any) -> bool:
    # Whoever has made one has imported PettingZoo.
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)


def takes_turns(env: Any) -> bool:
    return isinstance(env, sys.modules["pettingzoo"].AECEnv)
