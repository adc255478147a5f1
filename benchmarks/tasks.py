"""The tasks of the table in docs/results.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

CONFIGS = Path(__file__).parent.parent / "configs"
# The configs and the preset were chosen on other seeds than any of these. A task whose settings
# changed after a scoring has seeds of its own.
THREE_SEEDS, TEN_SEEDS = range(200, 203), range(200, 210)
FIVE_SEEDS, LATER_SEEDS, LATEST_SEEDS = range(300, 305), range(300, 303), range(310, 313)


class Task(NamedTuple):
    """`given` is what a user must say. `tuned` has the defaults' `seeds`, unless it has its own."""

    title: str
    given: dict
    tuned: dict | None = None
    seeds: Sequence[int] = THREE_SEEDS
    preset_seeds: Sequence[int] = THREE_SEEDS
    episodes: int = 20
    # By CleanRL, RL Zoo and Tianshou. Their sources and caveats are in docs/results.md.
    published: tuple[str, str, str] = ("", "", "")
    tuned_seeds: Sequence[int] = ()


def configured(name, published, seeds=range(100, 105), preset_seeds=THREE_SEEDS):
    """A config that only asks for the preset has no runs of its own."""
    tuned = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())["model"]
    given = {key: tuned[key] for key in ("env", "total_timesteps")}
    own = None if tuned == given | {"preset": "auto"} else tuned
    return Task(tuned["env"], given, own, seeds, preset_seeds, published=published)


def untuned(env, steps, episodes=20, title=None, seeds=THREE_SEEDS, **more):
    given = {"env": env, "total_timesteps": steps, **more}
    return Task(title or env.rpartition(":")[2], given, None, seeds, seeds, episodes)


def rescaled(env, steps, factor):
    wrapper = {"class_path": "tasks.scale_rewards", "init_args": {"factor": factor}}
    title = f"{env}, rewards x {factor:g}"
    return untuned(env, steps, title=title, env_options={"wrappers": [wrapper]})


def scale_rewards(env, factor):
    from gymnasium.wrappers import TransformReward

    return TransformReward(env, lambda reward: factor * reward)


TASKS = {
    "cartpole": configured("cartpole", ("490 (500k)", "500", "")),
    # Its return depends mostly on the start, so it plays many episodes.
    "pendulum": configured(
        "pendulum", ("-1,142 (8M)", "-172", ""), FIVE_SEEDS, FIVE_SEEDS
    )._replace(episodes=200),
    "acrobot": configured("acrobot", ("-86 (500k)", "-74", "")),
    "mountaincar": configured("mountaincar", ("-200 (500k)", "-110", "")),
    "lunarlander": configured("lunarlander", ("", "242", ""), preset_seeds=range(203, 206)),
    "bipedalwalker": configured("bipedalwalker", ("172 (8M)", "288", ""), preset_seeds=FIVE_SEEDS),
    "halfcheetah": configured(
        "halfcheetah", ("1,443", "5,819", "5,784"), range(105, 110), LATER_SEEDS
    ),
    "hopper": configured("hopper", ("2,383", "2,410", "2,609"), range(110, 115), LATEST_SEEDS),
    "walker2d": configured("walker2d", ("2,288", "3,479", "3,589"), preset_seeds=range(300, 310)),
    "swimmer": configured("swimmer", ("", "282", "67"), preset_seeds=LATER_SEEDS),
    "ant": configured("ant", ("1,774 (8M)", "1,327", "3,258"), preset_seeds=LATEST_SEEDS)._replace(
        tuned_seeds=range(320, 323)
    ),
    "humanoid": configured("humanoid", ("716", "", "787"), preset_seeds=LATEST_SEEDS),
    # It has no time limit, so a stuck policy's episodes are long.
    "cliffwalking": untuned("CliffWalking-v1", 300_000, 1, seeds=TEN_SEEDS)._replace(
        preset_seeds=range(300, 310)
    ),
    "frozenlake": untuned("FrozenLake8x8-v1", 300_000, 2000, seeds=TEN_SEEDS),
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
        "minigrid:MiniGrid-DoorKey-5x5-v0", 60_000, env_options={"ignore_keys": ["mission"]}
    )._replace(preset_seeds=LATEST_SEEDS),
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
