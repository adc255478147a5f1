"""The tasks that results.py scores. An ablation is one more variant of a task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import measures
import yaml

CONFIGS = Path(__file__).parent.parent / "configs"


class Variant(NamedTuple):
    """`settings` are PPOModule's arguments, as JSON can hold them.

    `seeds` are held out. If a score leads to a change of the variant, give it new ones.
    """

    settings: dict
    seeds: Sequence[int]
    processes: int = 1


class Task(NamedTuple):
    title: str
    variants: dict[str, Variant]
    episodes: int = 20
    measure: Callable = measures.mean_return
    # By CleanRL, RL Zoo and Tianshou. Their sources and caveats are in docs/results.md.
    published: tuple[str, str, str] = ("", "", "")
    # A number, or a function of the environment's id.
    optimum: float | Callable | None = None

    @property
    def steps(self):
        (steps,) = {variant.settings["total_timesteps"] for variant in self.variants.values()}
        return steps


def seeds(first, count=3):
    return range(first, first + count)


def config(name):
    return yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())["model"]


def untuned(env, steps, episodes=20, title=None, defaults=None, preset=None, **more):
    """`defaults` and `preset` are the seeds of those variants."""
    given = {"env": env, "total_timesteps": steps, **more}
    variants = {
        "defaults": Variant(given, defaults or seeds(200)),
        "preset": Variant(given | {"preset": "auto"}, preset or defaults or seeds(200)),
    }
    return Task(title or env.rpartition(":")[2], variants, episodes)


def configured(name, published, episodes=20, defaults=None, preset=None, tuned=None):
    """A config that only asks for the preset is no variant of its own."""
    settings, defaults = config(name), defaults or seeds(100, 5)
    env, steps = settings["env"], settings["total_timesteps"]
    task = untuned(env, steps, episodes, defaults=defaults, preset=preset or seeds(200))
    if settings != task.variants["preset"].settings:
        task.variants["tuned"] = Variant(settings, tuned or defaults)
    return task._replace(published=published)


def rescaled(env, steps, factor):
    wrapper = {"class_path": "problems.scale_rewards", "init_args": {"factor": factor}}
    title = f"{env}, rewards x {factor:g}"
    return untuned(env, steps, title=title, env_options={"wrappers": [wrapper]})


def check(title, env, steps, episodes=20, optimum=None, processes=1, **more):
    variant = Variant({"env": env, "total_timesteps": steps, **more}, seeds(0), processes)
    return Task(title or env, {"defaults": variant}, episodes, optimum=optimum)


def game(title, name, first_seed, measure, episodes, **more):
    variant = Variant(config(name) | more, seeds(first_seed))
    return Task(title, {"tuned": variant}, episodes, measure)


_RETURNS = {
    "cartpole": configured("cartpole", ("490 (500k)", "500", "")),
    # Its return depends mostly on the start, so it plays many episodes.
    "pendulum": configured(
        "pendulum", ("-1,142 (8M)", "-172", ""), 200, defaults=seeds(300, 5), preset=seeds(300, 5)
    ),
    "acrobot": configured("acrobot", ("-86 (500k)", "-74", "")),
    "mountaincar": configured("mountaincar", ("-200 (500k)", "-110", "")),
    "lunarlander": configured("lunarlander", ("", "242", ""), preset=seeds(203)),
    "bipedalwalker": configured("bipedalwalker", ("172 (8M)", "288", ""), preset=seeds(300, 5)),
    "halfcheetah": configured(
        "halfcheetah", ("1,443", "5,819", "5,784"), defaults=seeds(105, 5), preset=seeds(300)
    ),
    "hopper": configured(
        "hopper", ("2,383", "2,410", "2,609"), defaults=seeds(110, 5), preset=seeds(310)
    ),
    "walker2d": configured("walker2d", ("2,288", "3,479", "3,589"), preset=seeds(300, 10)),
    "swimmer": configured("swimmer", ("", "282", "67"), preset=seeds(300)),
    "ant": configured("ant", ("1,774 (8M)", "1,327", "3,258"), preset=seeds(310), tuned=seeds(320)),
    "humanoid": configured("humanoid", ("716", "", "787"), preset=seeds(310)),
    # It has no time limit, so a stuck policy's episodes are long.
    "cliffwalking": untuned(
        "CliffWalking-v1", 300_000, 1, defaults=seeds(200, 10), preset=seeds(300, 10)
    ),
    "frozenlake": untuned("FrozenLake8x8-v1", 300_000, 2000, defaults=seeds(200, 10)),
    "taxi": untuned("Taxi-v4", 300_000, 1000),
    "blackjack": untuned("Blackjack-v1", 100_000, 5000),
    "mountaincar-continuous": untuned("MountainCarContinuous-v0", 100_000),
    "lunarlander-continuous": untuned("LunarLanderContinuous-v3", 300_000),
    "reacher": untuned("Reacher-v5", 200_000, 100),
    "pusher": untuned("Pusher-v5", 200_000, 100),
    "double-pendulum": untuned("InvertedDoublePendulum-v5", 150_000),
    "dm-swingup": untuned("shimmy:dm_control/cartpole-swingup-v0", 150_000),
    "dm-reacher": untuned("shimmy:dm_control/reacher-easy-v0", 200_000),
    "dm-catch": untuned("shimmy:dm_control/ball_in_cup-catch-v0", 150_000),
    "doorkey": untuned(
        "minigrid:MiniGrid-DoorKey-5x5-v0",
        60_000,
        preset=seeds(310),
        env_options={"ignore_keys": ["mission"]},
    ),
    "repeat-previous": untuned(
        "popgym:popgym-RepeatPreviousEasy-v0",
        100_000,
        title="POPGym RepeatPreviousEasy, with a GRU",
        network={"memory": "gru"},
    ),
    "breakout": untuned(
        "minatar.gym:BaseEnv",
        3_000_000,
        100,
        "MinAtar Breakout",
        env_options={"kwargs": {"game": "breakout", "use_minimal_action_set": True}},
    ),
    "large-rewards": rescaled("Pendulum-v1", 100_000, 1e4),
    "small-rewards": rescaled("CartPole-v1", 100_000, 1e-4),
}

_BLIND, _LSTM = "problems:cartpole_without_velocities", {"memory": "lstm"}
_CHECKS = {
    "textbook": Task(
        "Pendulum-v1, `configs/textbook.yaml`",
        {"tuned": Variant(config("textbook"), seeds(0))},
        100,
    ),
    "frozenlake-4x4": check(None, "FrozenLake-v1", 500_000, 1000, measures.optimal_return),
    "cliffwalking-slippery": check(
        None, "CliffWalkingSlippery-v1", 500_000, 100, measures.optimal_return
    ),
    "no-velocities": check("CartPole without velocities", _BLIND, 200_000),
    "no-velocities-lstm": check(
        "the same, with `network.memory: lstm`", _BLIND, 200_000, optimum=500, network=_LSTM
    ),
    "errand": check(
        "a Dict observation, a mixed action, masks and an LSTM at once",
        "problems:Errand",
        40_000,
        200,
        optimum=2,
        network=_LSTM,
    ),
    "hopper-one-process": check("Hopper-v5, one process of 4 environments", "Hopper-v5", 200_000),
    "hopper-two-processes": check(
        "the same, two processes of 2", "Hopper-v5", 200_000, processes=2, n_envs=2
    ),
}

_TIMED = {"wrappers": ["problems.Timed"]}
_GAMES = {
    "tictactoe": game("tic-tac-toe", "tictactoe", 100, measures.against_random, 1000),
    "connect-four": game("Connect Four", "connect_four", 101, measures.against_random, 1000),
    "spread": game(
        "simple_spread_v4", "simple_spread", 100, measures.team_return, 200, env_options=_TIMED
    ),
    "spread-central": game(
        "the same, with a central critic",
        "simple_spread_central",
        103,
        measures.team_return,
        200,
        env_options=_TIMED,
    ),
    "speaker-listener": game(
        "simple_speaker_listener_v4", "simple_speaker_listener", 106, measures.heard_and_muted, 200
    ),
}

# Each suite is a table of docs/results.md.
SUITES = {"returns": _RETURNS, "checks": _CHECKS, "games": _GAMES}
TASKS = {name: task for suite in SUITES.values() for name, task in suite.items()}


def jobs_of(name, variant, other_seeds=None):
    """A job describes one run, and becomes the start of its row."""
    task = TASKS[name]
    settings, own_seeds, processes = task.variants[variant]
    how = {"settings": settings, "processes": processes}
    how |= {"measure": task.measure.__name__, "episodes": task.episodes}
    return [{"task": name, "variant": variant, "seed": s, **how} for s in other_seeds or own_seeds]
