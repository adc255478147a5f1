"""The tasks that results.py scores. An ablation is one more variant of a task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import disguises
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
    # The return of random play, which scores 0, and the best that is known, which scores 1.
    scale: tuple[float, float] | None = None

    @property
    def steps(self):
        (steps,) = {variant.settings["total_timesteps"] for variant in self.variants.values()}
        return steps


def seeds(first, count=3):
    return range(first, first + count)


def merged(settings, changes):
    groups = {k: settings.get(k, {}) | v for k, v in changes.items() if isinstance(v, dict)}
    return settings | changes | groups


def config(name):
    return yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())["model"]


def untuned(env, steps, scale=None, episodes=20, title=None, count=3, **more):
    """Return a task that trains with the default settings on `count` seeds."""
    variant = Variant({"env": env, "total_timesteps": steps, **more}, seeds(500, count))
    return Task(title or env.rpartition(":")[2], {"default": variant}, episodes, scale=scale)


def published(env, scores, scale=None, steps=1_000_000, episodes=20):
    return untuned(env, steps, scale, episodes)._replace(published=scores)


def dm(name, scale, steps=500_000, count=5):
    """Return a dm_control task in EnvPool, which steps it several times as fast."""
    env = f"{name.title().replace('-', '').replace('_', '')}-v1"
    options = {"vectorization": "envpool"}
    return untuned(env, steps, scale, 20, f"dm_control {name}", count, env_options=options)


def minatar(game, steps, scale, episodes=50, **more):
    options = {"kwargs": {"game": game, "use_minimal_action_set": True}}
    title = f"MinAtar {game}"
    return untuned(
        "minatar.gym:BaseEnv", steps, scale, episodes, title, env_options=options, **more
    )


def minigrid(name, steps, scale):
    options = {"ignore_keys": ["mission"]}
    return untuned(f"minigrid:MiniGrid-{name}-v0", steps, scale, env_options=options)


def popgym(name, scale):
    title, memory = f"POPGym {name}, with a GRU", {"memory": "gru"}
    return untuned(f"popgym:popgym-{name}-v0", 100_000, scale, title=title, network=memory)


def spread(critic):
    env, title = "mpe2.simple_spread_v4:parallel_env", f"simple_spread_v4, {critic} critic"
    return untuned(env, 500_000, (-27, -11.5), 200, title, agents={"critic": critic})


def brought(
    title, env, steps, measure=measures.mean_return, episodes=100, count=5, first=500, **more
):
    variant = Variant({"env": env, "total_timesteps": steps, **more}, seeds(first, count))
    return Task(title, {"default": variant}, episodes, measure)


def limited(name, steps, key, limit, episodes=100, measure=measures.return_and_cost):
    title = f"`{name}`, limit {limit}" + ", `best.ckpt`" * measure.__name__.startswith("best_")
    env, limits = f"brought:{name}", {key: limit}
    return brought(title, env, steps, measure, episodes, first=510, constraints=limits)


def smooth(title, env, steps, rate, **more):
    title += f", action rate {rate}" if rate else ""
    measure = measures.return_and_action_rate
    return brought(title, env, steps, measure, update={"max_action_rate": rate}, **more)


def check(title, env, steps, episodes=20, optimum=None, processes=1, **more):
    variant = Variant(
        {"env": env, "total_timesteps": steps, "preset": None, **more}, seeds(0), processes
    )
    return Task(title or env, {"plain": variant}, episodes, optimum=optimum)


def game(title, name, first_seed, measure, episodes, **more):
    variant = Variant(config(name) | more, seeds(first_seed))
    return Task(title, {"tuned": variant}, episodes, measure)


_RETURNS = {
    "cartpole": published("CartPole-v1", ("490 (500k)", "500", ""), (22, 500), steps=100_000),
    # Its return depends mostly on the start, so it plays many episodes.
    "pendulum": published("Pendulum-v1", ("-1,142 (8M)", "-172", ""), (-1230, -145), 100_000, 200),
    "acrobot": published("Acrobot-v1", ("-86 (500k)", "-74", ""), (-499, -66)),
    "mountaincar": published("MountainCar-v0", ("-200 (500k)", "-110", ""), (-200, -96)),
    "lunarlander": published("LunarLander-v3", ("", "242", ""), (-180, 286)),
    "bipedalwalker": published("BipedalWalker-v3", ("172 (8M)", "288", ""), steps=5_000_000),
    "halfcheetah": published("HalfCheetah-v5", ("1,443", "5,819", "5,784"), (-285, 11_232)),
    "hopper": published("Hopper-v5", ("2,383", "2,410", "2,609"), (18, 3450)),
    "walker2d": published("Walker2d-v5", ("2,288", "3,479", "3,589"), (1, 4710)),
    "swimmer": published("Swimmer-v5", ("", "282", "67"), (0, 356)),
    "ant": published("Ant-v5", ("1,774 (8M)", "1,327", "3,258"), (-60, 5637)),
    "humanoid": published("Humanoid-v5", ("716", "", "787"), (105, 5887)),
    # It has no time limit, so a stuck policy's episodes are long.
    "cliffwalking": untuned("CliffWalking-v1", 300_000, None, 1, count=10),
    "frozenlake": untuned("FrozenLake8x8-v1", 300_000, (0, 0.913), 2000, count=10),
    "blackjack": untuned("Blackjack-v1", 100_000, (-0.395, -0.043), 5000),
    "lunarlander-continuous": untuned("LunarLanderContinuous-v3", 200_000, (-215, 286)),
    "double-pendulum": untuned("InvertedDoublePendulum-v5", 100_000, (50, 9360), 10),
    "taxi": untuned("Taxi-v4", 300_000, (-200, 7.93), 1000),
    **{
        f"mountaincar-continuous-{steps}": untuned(
            "MountainCarContinuous-v0", steps, (-33, 97), count=10
        )
        for steps in (100_000, 499_999, 500_001)
    },
    "dm-swingup": dm("cartpole-swingup", (25, 871)),
    "dm-reacher": dm("reacher-easy", (70, 977)),
    "dm-catch": dm("ball_in_cup-catch", (50, 976)),
    "dm-cheetah": dm("cheetah-run", (5, 805)),
    "dm-walker": dm("walker-walk", (35, 958)),
    "dm-pendulum": dm("pendulum-swingup", (0, 837)),
    "finger-spin": dm("finger-spin", (3, 990)),
    "point-mass": dm("point_mass-easy", (5, 900)),
    "sparse-swingup": dm("cartpole-swingup_sparse", (0, 840)),
    "doorkey": minigrid("DoorKey-5x5", 60_000, (0.03, 0.965)),
    "key-corridor": minigrid("KeyCorridorS3R1", 100_000, (0.01, 0.95)),
    "unlock": minigrid("Unlock", 100_000, (0.02, 0.96)),
    "position-only": popgym("PositionOnlyCartPoleEasy", (0.11, 1)),
    "repeat-previous": popgym("RepeatPreviousEasy", (-0.5, 1)),
    "breakout": minatar("breakout", 2_000_000, (0.4, 38)),
    "freeway": minatar("freeway", 2_000_000, (0.1, 58), 10),
    "invaders": minatar("space_invaders", 2_000_000, (4, 131)),
    # Its observation is a cube, which does not show where the channels are.
    "seaquest": minatar("seaquest", 2_000_000, None, network={"channels": "last"}),
    # A policy that repeats a move which shifts no tile plays on until the cutoff.
    "2048": untuned("problems:Game2048", 1_000_000, None, 200, "2048", 5),
    "bits": untuned("problems:BitFlipping", 1_000_000, (0, 1), 200, "flipping 16 bits", 5),
    "chain-30": untuned("problems:ShuffledChain", 1_000_000, (-0.15, 0.7), 1, "a chain of 30", 5),
    "spread-own": spread("own"),
    "spread-all": spread("central"),
    "chain": untuned("problems:Chain", 200_000, (-0.07, 0.86), 1),
    "inventory": untuned("problems:Inventory", 100_000, (-95_500, 13_900), 100),
    "trading": untuned("problems:Trading", 100_000, (-34.5, 20.7), 500),
    "thermostat": untuned("problems:Thermostat", 100_000, (-78.6, -15), 100),
    "maze": untuned("problems:Maze", 200_000, (-1, 9.6)),
    "parking-unlocked": untuned("problems:Parking", 200_000, (-1.2, 10), 100),
    "dock": untuned("brought:Dock", 200_000, (-3.3, 8.78), 100, count=5),
}
_MUJOCO = "halfcheetah", "hopper", "walker2d", "swimmer", "ant", "humanoid"
_DM = [name for name in _RETURNS if name.startswith("dm-")]
# Their first seeds have led to changes of the preset.
_NEW_SEEDS = dict.fromkeys(_MUJOCO, seeds(610, 5)) | dict.fromkeys(_DM, seeds(860, 5))
_NEW_SEEDS |= dict.fromkeys(["spread-own", "spread-all", "inventory", "thermostat"], seeds(500, 5))
_NEW_SEEDS |= {"sparse-swingup": seeds(860, 5), "finger-spin": seeds(860, 5)}
_NEW_SEEDS |= {"pendulum": seeds(500, 5), "2048": seeds(510, 5), "key-corridor": seeds(520, 5)}
_NEW_SEEDS |= dict.fromkeys(["maze", "parking-unlocked"], seeds(700, 5))
for _name, _seeds in _NEW_SEEDS.items():
    _variants = _RETURNS[_name].variants
    _variants["default"] = _variants["default"]._replace(seeds=_seeds)


def longer(task, steps, own_seeds=None):
    default = task.variants["default"]
    variant = Variant(default.settings | {"total_timesteps": steps}, own_seeds or default.seeds[:3])
    return task._replace(variants={"default": variant}, published=Task._field_defaults["published"])


_QUICK = "cartpole", "pendulum", "frozenlake", "taxi", "doorkey", "chain", "inventory", "thermostat"
_LONGER = {f"{n}-longer": longer(_RETURNS[n], 4 * _RETURNS[n].steps) for n in (*_QUICK, "maze")}
_LONGER |= {f"{name}-longer": longer(_RETURNS[name], 3_000_000, seeds(600)) for name in _DM}

_ONE_GOAL = {"kwargs": {"continuing_task": False}}
# These were scored once, with no look at them before.
_LOCKED = {
    "walker-stand": dm("walker-stand", (130, 985), 200_000),
    "finger-turn": dm("finger-turn_easy", (121, 960), 200_000),
    "fish-upright": dm("fish-upright", (293, 950), 200_000),
    "sparse-balance": dm("cartpole-balance_sparse", (58, 1000), 200_000),
    "reacher": untuned("Reacher-v5", 200_000, (-43.5, -3.6), 100),
    "pusher": untuned("Pusher-v5", 200_000, (-147, -23), 50),
    "multi-room": minigrid("MultiRoom-N2-S4", 100_000, (0, 0.85)),
    "lava-gap": minigrid("LavaGapS7", 100_000, (0, 0.95)),
    "asterix": minatar("asterix", 200_000, (0.5, 15)),
    "point-maze": untuned(
        "gymnasium_robotics:PointMaze_UMaze-v3", 200_000, (0.2, 1), 100, env_options=_ONE_GOAL
    ),
}
for _variants in (_task.variants for _task in _LOCKED.values()):
    _variants["default"] = _variants["default"]._replace(seeds=seeds(500, 5))


def disguised(task, disguise):
    factor = disguises.REWARD_FACTOR if disguise is disguises.other_units else 1
    options = {"env_options": {"wrappers": [f"disguises.{disguise.__name__}"]}}
    variant = Variant(merged(task.variants["default"].settings, options), seeds(920, 5))
    scale = tuple(factor * end for end in task.scale)
    return task._replace(variants={"default": variant}, scale=scale)


DISGUISED = "dock", "parking-unlocked", "maze", "mountaincar-continuous-100000", "pendulum"
_DISGUISED = {
    f"{name}-{disguise.__name__}": disguised(_RETURNS[name], disguise)
    for name in DISGUISED
    for disguise in disguises.DISGUISES
}

# Each takes one part out of the preset, on the tasks that it is meant for.
ABLATIONS = {
    "no novelty bonus": (
        {"exploration": {"novelty": 0}},
        ["chain", "key-corridor", "mountaincar-continuous-100000", "maze"],
    ),
    "novelty without homing, whatever the rewards": (
        {"exploration": {"only_if_sparse": False}},
        ["dock", "maze", "parking-unlocked"],
    ),
    "no PopArt": (
        {"update": {"popart": False}},
        ["doorkey", "key-corridor", "sparse-swingup"],
    ),
    "advantages standardised in each minibatch": (
        {"normalize": {"advantages": True}, "max_grad_norm": 0.5},
        ["dm-reacher", "dm-cheetah", "dock", "breakout"],
    ),
    "copies in phase": (
        {"env_options": {"stagger": False}},
        [
            "dm-reacher",
            "dm-catch",
            "sparse-swingup",
            "mountaincar-continuous-100000",
            "halfcheetah",
        ],
    ),
    "an uncensored Gaussian": (
        {"network": {"censor_actions": False}},
        ["dm-pendulum", "dm-cheetah", "mountaincar-continuous-100000", "maze"],
    ),
    "no penalty on stalls": (
        {"exploration": {"avoid_stalls": False}},
        ["2048", "key-corridor", "unlock"],
    ),
    "wide noise whatever it costs": (
        {"exploration": {"fit_noise": False}},
        ["halfcheetah", "lunarlander-continuous", "dock"],
    ),
}
for _part, (_changes, _names) in ABLATIONS.items():
    for _variants in (_RETURNS[_name].variants for _name in _names):
        _default = _variants["default"]
        _variants[_part] = Variant(merged(_default.settings, _changes), _default.seeds[:3])

_CHOOSING, _WATCHED = {"choose_from": "observation"}, {"every": 10_000, "n_episodes": 50}
_LIMITED = {"measure": measures.return_and_cost}
_UNITS = {"class_path": "brought.InOtherUnits", "init_args": {"rewards": 1e-3, "costs": 1e3}}
_TO_3000 = {"every": 25_000, "n_episodes": 5, "target_return": 3000}
_HIDDEN, _DURATIONS = {"network": {"critic_only_keys": ["hidden"]}}, {"duration_key": "time"}
_BROUGHT = {
    "dispatch": brought(
        "`Dispatch`, 10 to 30 jobs",
        "brought:Dispatch",
        500_000,
        measures.beside_tardiness_rule,
        count=3,
        sets=_CHOOSING,
    ),
    "dispatch-padded": brought(
        "the same, padded",
        "brought:PaddedDispatch",
        500_000,
        measures.beside_tardiness_rule,
        count=3,
        sets=_CHOOSING | {"tables": ["observation"]},
    ),
    "tour": brought(
        "`Tour` of 20 points",
        "brought:Tour",
        2_000_000,
        measures.beside_nearest_neighbour,
        count=3,
        sets={"choose_from": "left"},
    ),
    "guests": brought(
        "`Guests`, 20 nodes",
        "brought:Guests",
        50_000,
        measures.beside_greedy_rule,
        count=3,
        sets=_CHOOSING,
    ),
    "dock-logs": brought(
        "`Dock`, from 50 logged episodes",
        "brought:Dock",
        150_000,
        demonstrations="dock.npz",
        evaluation=_WATCHED,
    ),
    "dock-function": brought(
        "the same, from the function",
        "brought:Dock",
        150_000,
        demonstrations={"class_path": "brought.damped_controller"},
        evaluation=_WATCHED,
    ),
    "mountaincar-rule": brought(
        "MountainCar-v0, from a rule",
        "MountainCar-v0",
        1_000_000,
        demonstrations={"class_path": "brought.push_along"},
    ),
    "hopper-logs": brought(
        "Hopper-v5 to 3,000, from 20 episodes",
        "Hopper-v5",
        1_000_000,
        measures.steps_taken,
        20,
        first=510,
        demonstrations="hopper.npz",
        evaluation=_TO_3000,
    ),
    "hopper-to-3000": brought(
        "the same, from nothing",
        "Hopper-v5",
        1_000_000,
        measures.steps_taken,
        20,
        evaluation=_TO_3000,
    ),
    "capital": brought(
        "`Capital`", "brought:Capital", 40_000, measures.gain, env_options={"info_keys": ["gain"]}
    ),
    "heater": limited("Heater", 40_000, "cold", 5),
    "heater-longer": limited("Heater", 100_000, "cold", 5),
    "edge": limited("Edge", 40_000, "cost", 0),
    "edge-half": limited("Edge", 40_000, "cost", 0.5),
    "rig": limited("Rig", 100_000, "jerk", 40),
    "rig-free": brought("the same, with no limit", "brought:Rig", 100_000, first=510),
    "rig-sensors": smooth(
        "`Rig`, `hidden` for the critic", "brought:Rig", 100_000, None, **_HIDDEN
    ),
    "rig-smooth": smooth("the same", "brought:Rig", 100_000, 0.03, **_HIDDEN),
    "cheetah-free": smooth("HalfCheetah-v5", "HalfCheetah-v5", 500_000, None, episodes=20),
    "cheetah-smooth": smooth("the same", "HalfCheetah-v5", 500_000, 0.16, episodes=20),
    "loads": brought("`Loads`, in hours", "brought:Loads", 100_000, env_options=_DURATIONS),
    "loads-seconds": brought(
        "the same, in seconds",
        "brought:Loads",
        100_000,
        env_options=_DURATIONS | {"kwargs": {"per_hour": 3600}},
    ),
    "gamble": limited("Gamble", 30_000, "crash", 0.01, 10_000, measures.best_return_and_cost),
    "battery": brought(
        "`Battery`, limit 10",
        "brought:Battery",
        300_000,
        first=510,
        constraints={"cost": 10},
        **_LIMITED,
    ),
    "battery-units": brought(
        "the same, costs x 1,000, rewards x 0.001",
        "brought:Battery",
        300_000,
        constraints={"cost": 10_000},
        env_options={"wrappers": [_UNITS]},
        **_LIMITED,
    ),
    "speed-limit": brought(
        "HalfCheetah-v5, 25 steps above 3.2",
        "HalfCheetah-v5",
        2_000_000,
        episodes=20,
        first=510,
        constraints={"cost": 25},
        env_options={"wrappers": ["brought.SpeedLimit"]},
        **_LIMITED,
    ),
    "scripted": brought(
        "tic-tac-toe against a script",
        "pettingzoo.classic.tictactoe_v3:env",
        50_000,
        measures.against_the_script,
        1,
        agents={"fixed": {"player_2": {"class_path": "brought.win_or_block"}}},
    ),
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

# Each of the first five suites is a table of docs/results.md.
SUITES = {"returns": _RETURNS, "locked": _LOCKED, "longer": _LONGER, "brought": _BROUGHT}
SUITES |= {"disguised": _DISGUISED, "checks": _CHECKS, "games": _GAMES}
TASKS = {name: task for suite in SUITES.values() for name, task in suite.items()}


def jobs_of(name, variant, other_seeds=None):
    """A job describes one run, and becomes the start of its row."""
    task = TASKS[name]
    settings, own_seeds, processes = task.variants[variant]
    how = {"settings": settings, "processes": processes}
    how |= {"measure": task.measure.__name__, "episodes": task.episodes}
    return [{"task": name, "variant": variant, "seed": s, **how} for s in other_seeds or own_seeds]
