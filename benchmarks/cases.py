"""What is timed. Within a case, every contender does the same work."""

from dataclasses import dataclass, field, replace
from functools import partial

import gymnasium


class TaxiWithMaskMethod(gymnasium.Wrapper):
    """MaskablePPO finds masks only through this method."""

    def __init__(self):
        super().__init__(gymnasium.make("Taxi-v4"))

    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


def minatar(game):
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


def pong():
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)


def robots(n_envs, device="cpu"):
    from robots import RslRlRobots

    return RslRlRobots(n_envs, device)


@dataclass(frozen=True)
class Contender:
    """`options` go to the library's constructor. `target` is the least ratio to the baseline.

    A text that starts with `custom.` names something in that file, which only a contender imports.
    """

    library: str
    options: dict = field(default_factory=dict)
    target: float | None = None
    processes: int = 1
    device: str = "cpu"


@dataclass(frozen=True)
class Case:
    """The first contender is the baseline. `n_envs` is the total over processes."""

    env: object
    contenders: dict[str, Contender]
    n_envs: int = 1
    n_steps: int = 2048
    batch_size: int = 64
    n_epochs: int = 10
    cores: int = 1


def ours(target=None, processes=1, device="cpu", **options):
    return Contender("ppo_lightning", options, target, processes, device)


def grid_case(game, target):
    options = {"policy": "MlpPolicy", "policy_kwargs": "custom.GRID_CNN"}
    contenders = {
        "SB3": Contender("stable_baselines3.PPO", options),
        "fused": ours(target, engine="fused", network={"share_encoder": True}),
        "torch": ours(engine="torch", network={"share_encoder": True}),
    }
    return Case(partial(minatar, game), contenders, 16, n_steps=128, batch_size=256, n_epochs=4)


def robots_case(n_envs, sizes, device="cpu"):
    """rsl_rl's usual work. Without a KL target, neither library ever skips a gradient step."""
    peer, own = (
        {"hidden_sizes": sizes, "schedule": "fixed"},
        {"hidden_sizes": sizes, "activation": "elu"},
    )
    contenders = {"rsl_rl": Contender("rsl_rl", peer, device=device)}
    if device == "cpu":
        contenders |= {name: ours(engine=name, network=own) for name in ("fused", "torch")}
    else:
        contenders |= {
            "rsl_rl, compiled": Contender(
                "rsl_rl", peer | {"compile_mode": "default"}, device=device
            ),
            "on the GPU": ours(device=device, network=own),
            "with CUDA graphs": ours(2, device=device, network=own, update={"compile": True}),
        }
    work = {"n_steps": 24, "batch_size": 6 * n_envs, "n_epochs": 5}
    return Case(
        partial(robots, n_envs, device),
        contenders,
        n_envs,
        **work,
        cores=1 if device == "cpu" else 3,
    )


SB3 = Contender("stable_baselines3.PPO", {"policy": "MlpPolicy"})
SBX = Contender("sbx.PPO", {"policy": "MlpPolicy"})
RL_TOOLS = Contender("rltools.PPO")
CASES = {
    "cartpole": Case(
        "CartPole-v1",
        {
            "SB3": SB3,
            "SBX": SBX,
            "fused": ours(31, engine="fused"),
            "fused, own policy_loss": ours(10, engine="fused", module="custom.OwnPolicyLoss"),
            "fused, own loss": ours(10, engine="fused", module="custom.OwnLoss"),
            "fused, own networks": ours(
                20, network={"actor": "custom.Mlp", "critic": "custom.Mlp"}
            ),
        },
    ),
    "halfcheetah": Case(
        "HalfCheetah-v5",
        {"SB3": SB3, "SBX": SBX, "fused": ours(13, engine="fused"), "torch": ours(engine="torch")},
    ),
    "64-cartpoles": Case(
        "CartPole-v1",
        {
            "SB3": SB3,
            "fused": ours(engine="fused"),
            "fused, EnvPool": ours(engine="fused", env_options={"vectorization": "envpool"}),
            "fused, native": ours(8, engine="fused", env_options={"vectorization": "native"}),
        },
        n_envs=64,
        n_steps=128,
        batch_size=2048,
        n_epochs=4,
    ),
    "masks": Case(
        TaxiWithMaskMethod,
        {
            "MaskablePPO": Contender("sb3_contrib.MaskablePPO", {"policy": "MlpPolicy"}),
            "fused": ours(15, engine="fused"),
        },
    ),
    "memory": Case(
        "CartPole-v1",
        {
            "RecurrentPPO": Contender(
                "sb3_contrib.RecurrentPPO",
                {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 64}},
            ),
            "fused": ours(15, engine="fused", network={"memory": "lstm"}),
            "torch": ours(engine="torch", network={"memory": "lstm"}),
        },
        n_envs=8,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
    ),
    "minatar": grid_case("breakout", 3),
    # Unlike Breakout's first images, its own hardly ever recur.
    "minatar-freeway": grid_case("freeway", None),
    "pendulum-rltools": Case("Pendulum-v1", {"rl-tools": RL_TOOLS, "fused": ours(1.2)}),
    "halfcheetah-rltools": Case("HalfCheetah-v5", {"rl-tools": RL_TOOLS, "fused": ours(1.05)}),
    "pong": Case(
        pong,
        {
            "SB3": Contender("stable_baselines3.PPO", {"policy": "CnnPolicy"}),
            "torch": ours(network={"hidden_sizes": [], "share_encoder": True}),
        },
        n_envs=8,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
    ),
    "robots": robots_case(4096, [64, 64]),
    "robots-wide": robots_case(1024, [512, 256, 128]),
    "two-processes": Case(
        "Hopper-v5",
        {"one process": ours(engine="fused"), "two processes": ours(1.5, 2, engine="fused")},
        n_envs=4,
        n_steps=512,
        cores=2,
    ),
}


def on_a_gpu(case, **options):
    """Its peer and ours there, and ours on the CPU. The driver and autograd have threads too."""
    name, peer = next(iter(case.contenders.items()))
    contenders = {
        f"{name} on the GPU": replace(peer, device="cuda"),
        "on the GPU": ours(device="cuda", **options),
        "on the CPU": ours(**options),
    }
    return replace(case, contenders=contenders, cores=3)


GPU_CASES = {
    "gpu-cartpole": on_a_gpu(CASES["cartpole"]),
    "gpu-memory": on_a_gpu(CASES["memory"], network={"memory": "lstm"}),
    "gpu-pong": on_a_gpu(CASES["pong"], **CASES["pong"].contenders["torch"].options),
    "gpu-robots": robots_case(4096, [512, 256, 128], "cuda"),
}
CASES |= GPU_CASES
