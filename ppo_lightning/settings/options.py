"""Declares every setting, with its default, its parsing rule and its help text."""

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

from gymnasium import Env
from gymnasium.vector import VectorEnv

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.logged_steps import DEMONSTRATIONS
from ppo_lightning.settings.references import FUNCTION, REFERENCE, path_or_function
from ppo_lightning.settings.rules import (
    BOOLEAN,
    KEYWORDS,
    TEXT,
    Options,
    ParsingRule,
    choice,
    either,
    group,
    integer,
    list_of,
    number,
    optional,
    points,
    require,
    setting,
)

EnvLike: TypeAlias = str | Callable[[], Any] | Env | VectorEnv
Schedule: TypeAlias = float | Sequence[float] | Callable[[float], float]

DEFAULT_N_ENVS = 4
REPLAY_LIMIT = 10_000
N_EPISODES = integer(1, 1_000_000)
_WIDTHS = list_of(integer(1), longest=1_000)


class Default(enum.Enum):
    """The type of `DEFAULT`, which marks an argument that was left out for the preset to choose."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return self.name


DEFAULT = Default.DEFAULT


def _parse_info_key(key: Any) -> str:
    """Parse an info key to log, and reject one whose name would clash with a built-in metric."""
    if TEXT.parse(key) in ("ep_rew_mean", "ep_len_mean", "success_rate", "restarts"):
        raise PPOError(
            f"env_options.info_keys or constraints names {key!r}, but rollout/{key} is a metric "
            "already. Report the number under another key."
        )
    return str(key)


_INFO_KEY = ParsingRule("text", _parse_info_key)


def _parse_groups(groups: Any) -> dict[str, tuple[str, ...]]:
    """Parse `agents.groups` into a dict from each group's name to its agents. None may be empty."""
    members = list_of(ParsingRule("", str))
    parsed = {str(name): members.parse(agents) for name, agents in {**groups}.items()}
    require(all(parsed.values()))
    return parsed


_GROUPS = ParsingRule("a mapping from each group's name to a list of its agents", _parse_groups)


_SETS_BY_ACTION = ParsingRule(
    "a mapping from an action's keys to sets",
    lambda keys: {TEXT.parse(action): TEXT.parse(key) for action, key in {**keys}.items()},
)


_CONSTRAINTS = ParsingRule(
    "a mapping from info keys to numbers",
    lambda thresholds: {
        _parse_info_key(k): number().parse(v) for k, v in {**(thresholds or {})}.items()
    },
)
_FIXED_POLICY = path_or_function('a checkpoint, a function from observation to action, or "random"')
_FIXED_POLICIES = ParsingRule(
    f"a mapping from agents or groups to policies, each of which is {_FIXED_POLICY.expects}",
    lambda policies: {str(k): _FIXED_POLICY.parse(v) for k, v in {**(policies or {})}.items()},
)


def schedule(rule: ParsingRule) -> ParsingRule:
    """Return a parser for a setting that may change during training, such as the learning rate.

    It accepts a constant, a list of evenly spaced values, or a function of the training progress.
    """
    return either(points(rule), FUNCTION)


@dataclass(frozen=True, kw_only=True)
class EnvOptions(Options):
    """The `env_options` settings: how environments are created and stepped."""

    _prefix = "env_options."

    kwargs: Mapping[str, Any] = setting(
        {}, KEYWORDS, "Keyword arguments for gymnasium.make, or for the factory."
    )
    max_episode_steps: int | None = setting(
        None, optional(integer(1)), "A time limit, in place of the registered one."
    )
    wrappers: Sequence[Any] = setting(
        (), list_of(REFERENCE), "Gymnasium wrappers, the innermost first."
    )
    ignore_keys: Sequence[str] = setting(
        (), list_of(TEXT), "Keys of a Dict observation to leave out (a.b for a nested one)."
    )
    frame_stack: int = setting(1, integer(1), "How many observations to stack, after the wrappers.")
    vectorization: str = setting(
        "sync",
        choice("auto", "sync", "async", "native", "envpool"),
        "sync steps the environments in this process, async in subprocesses, native in their "
        "own batched implementation, and envpool in EnvPool's threads. auto is async where that "
        "is safe and faster, and otherwise sync.",
    )
    n_workers: int | None = setting(
        None,
        optional(integer(1)),
        "With async, the number of worker subprocesses; null is one for each environment.",
    )
    max_restarts: int = setting(
        0,
        integer(0),
        "How many times in a run an environment that raises, dies or times out is recreated. In a "
        "batch, how many episodes may be cut short by a NaN.",
    )
    step_timeout: float | None = setting(
        None,
        optional(number(positive=True)),
        "With async, the seconds after which a step or a reset counts as a failure; null is never.",
    )
    index_key: str | None = setting(
        None,
        optional(TEXT),
        "The keyword argument through which the factory gets an index that is unique among the "
        "run's live environments.",
    )
    device_key: str | None = setting(
        None,
        optional(TEXT),
        "The keyword argument through which the factory gets this process's device, as in cuda:0.",
    )
    duration_key: str | None = setting(
        None,
        optional(TEXT),
        "The info key that holds how long each step took. gamma is then per unit of that time.",
    )
    stagger: bool = setting(
        False,
        BOOLEAN,
        "Put long episodes out of phase: start a simulator's at random points of their time limit, "
        "or else reset one environment after each of the first rollouts.",
    )
    whole_episodes: bool = setting(
        False,
        BOOLEAN,
        "After n_steps, keep collecting until each environment has finished its episode.",
    )
    info_keys: Sequence[str] = setting(
        (), list_of(_INFO_KEY), "Numbers in an episode's last info to log as rollout/KEY."
    )
    action_masks: bool = setting(True, BOOLEAN, "Look for action masks, and obey them.")
    episode_cutoff: int = setting(
        10_000,
        integer(1),
        "Where there is no time limit, evaluation, recording and whole_episodes cut an episode "
        "after this many steps.",
    )
    replay_limit: int | None = setting(
        None,
        optional(integer(0)),
        "A resume replays the episodes in progress if they are at most this long. 0 never "
        f"replays; null is {REPLAY_LIMIT:,}, or 0 if env is an instance.",
    )


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(Options):
    """The `network` settings: the actor's and critic's architecture, and the action noise."""

    _prefix = "network."

    hidden_sizes: Sequence[int] = setting(
        (64, 64), _WIDTHS, "The widths of the hidden layers of each network.", defines_policy=True
    )
    critic_hidden_sizes: Sequence[int] | None = setting(
        None,
        optional(_WIDTHS),
        "The widths of the critic's hidden layers; null is hidden_sizes.",
        defines_policy=True,
    )
    activation: str = setting(
        "tanh",
        choice("tanh", "relu", "elu", "silu"),
        "The activation of the hidden layers: tanh, relu, elu or silu.",
        defines_policy=True,
    )
    layer_norm: bool = setting(
        False,
        BOOLEAN,
        "Add a LayerNorm before each hidden layer's activation.",
        defines_policy=True,
    )
    log_std_init: float = setting(
        -0.5, number(-20, 20), "The initial log standard deviation of continuous actions."
    )
    learn_std: bool = setting(True, BOOLEAN, "Learn the standard deviation of continuous actions.")
    max_std: Schedule | None = setting(
        None,
        optional(either(points(number(positive=True), may_touch_0=False), FUNCTION)),
        "A cap on the standard deviation of continuous actions, applied before each rollout; null "
        "is off.",
    )
    censor_actions: bool = setting(
        False,
        BOOLEAN,
        "In log-probabilities and the entropy, count a sample past a bound as that bound.",
    )
    rescale_actions: bool = setting(
        True,
        BOOLEAN,
        "Act in [-1, 1] and map to the Box's bounds, not in the Box's own units.",
        defines_policy=True,
    )
    distribution: Any = setting(
        None,
        optional(REFERENCE),
        "Your class in place of the Gaussian of continuous actions.",
        defines_policy=True,
    )
    memory: Any = setting(
        None,
        optional(either(choice("lstm", "gru"), REFERENCE)),
        "A recurrent layer in each network: lstm, gru or your nn.Module.",
        defines_policy=True,
    )
    memory_size: int = setting(
        64, integer(1), "The hidden size of an lstm or a gru.", defines_policy=True
    )
    sequence_length: int = setting(
        16, integer(1), "The length of truncated backpropagation through time."
    )
    encoder: Any = setting(
        None, optional(REFERENCE), "Your nn.Module from the observation to features."
    )
    actor: Any = setting(None, optional(REFERENCE), "Your nn.Module in place of the actor's MLP.")
    critic: Any = setting(None, optional(REFERENCE), "Your nn.Module in place of the critic's MLP.")
    image_features: int | None = setting(
        None,
        optional(integer(1)),
        "The size of a CNN's output; null is 512 for an image and 128 for a small grid.",
        defines_policy=True,
    )
    shallow_cnn: bool = setting(
        False,
        BOOLEAN,
        "Give a grid with a side under 12 one wide convolution and a LayerNorm, not two "
        "convolutions.",
        defines_policy=True,
    )
    channels: str | None = setting(
        None,
        optional(choice("first", "last", "shorter")),
        "Whether an image's channels come first, last or at its shorter end; null reads that from "
        "its shape.",
        defines_policy=True,
    )
    cameras: bool | None = setting(
        None,
        optional(BOOLEAN),
        "Give a CNN to floats of a picture's shape, even without bounds; null is on in a new run.",
        defines_policy=True,
    )
    share_encoder: bool = setting(
        False, BOOLEAN, "The critic uses the actor's encoder or CNN.", defines_policy=True
    )
    mask_as_input: bool = setting(
        False,
        BOOLEAN,
        "An action_mask within the observation is also an input of the networks.",
        defines_policy=True,
    )
    actor_keys: Sequence[str] | None = setting(
        None,
        optional(list_of(TEXT)),
        "The observation keys that the actor sees; null is all, or a simulator's group actor, "
        "policy or state. The critic sees all.",
        defines_policy=True,
    )
    critic_only_keys: Sequence[str] = setting(
        (),
        list_of(TEXT),
        "Observation keys that the critic alone sees (a.b for a nested one).",
        defines_policy=True,
    )

    @property
    def has_custom_modules(self) -> bool:
        """Whether the user supplied a custom encoder, actor, critic or recurrent layer."""
        is_stock = isinstance(self.memory, str | None)
        return not (is_stock and self.encoder is self.actor is self.critic is None)


@dataclass(frozen=True, kw_only=True)
class SetOptions(Options):
    """The `sets` settings, for observations with any number of elements.

    Such an observation is a `Sequence`, a `Graph` or a padded table.
    """

    _prefix = "sets."
    choose_from: str | Mapping[str, str] | None = setting(
        None,
        optional(either(TEXT, _SETS_BY_ACTION)),
        "The key of the set from which a Discrete action picks an element, by its index.",
        defines_policy=True,
    )
    tables: Sequence[str] = setting(
        (),
        list_of(TEXT),
        "Keys of 2-D Box observations to treat as sets: each row is an element, and a row of "
        "zeros is padding.",
        defines_policy=True,
    )
    ordered: Sequence[str] | None = setting(
        None,
        optional(list_of(TEXT)),
        "Keys of Sequence observations whose elements also get their position as a feature; null "
        "is every Sequence that no action chooses from.",
        defines_policy=True,
    )
    hidden_size: int = setting(
        64,
        integer(1, 4096),
        "The width of the layers that encode each element of a set.",
        defines_policy=True,
    )
    attention_layers: int = setting(
        0, integer(0, 100), "Layers of attention among a set's elements.", defines_policy=True
    )
    message_layers: int = setting(
        2, integer(0, 100), "Rounds of message passing along a graph's edges.", defines_policy=True
    )
    max_elements: int = setting(
        100_000,
        integer(1, 2**24),
        "A set with more elements, or a graph with more edges, is refused.",
    )


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(Options):
    """The `update` settings: how advantages are estimated and the epochs over a rollout are run."""

    _prefix = "update."

    recompute_advantages: bool = setting(
        True, BOOLEAN, "Estimate advantages before each epoch, not only before the first."
    )
    bootstrap: bool = setting(
        True,
        BOOLEAN,
        "On truncation, bootstrap from the final observation's value, or from the last one seen.",
    )
    average_reward: bool = setting(
        False, BOOLEAN, "Until an episode terminates, maximise the average reward, undiscounted."
    )
    fit_horizon: bool = setting(
        False, BOOLEAN, "Without bootstrap, adapt gamma and gae_lambda to the episode's time limit."
    )
    time_aware: bool = setting(
        False, BOOLEAN, "Without bootstrap, scale the critic's values by the time that is left."
    )
    fit_time_unit: bool = setting(
        False,
        BOOLEAN,
        "With env_options.duration_key, gamma is for the mean step of the first rollout instead.",
    )
    max_action_rate: float | None = setting(
        None,
        optional(number(positive=True)),
        "The most that the deterministic policy's continuous actions may change in a step, on "
        "average and as a share of their range; null is off.",
    )
    absorbing_success: bool = setting(
        False,
        BOOLEAN,
        "A success that ends an episode is also paid for the steps that were left, so that "
        "hovering near it is never worth more. It is on in a batched simulator.",
    )
    popart: bool = setting(
        False,
        BOOLEAN,
        "As the reward scale changes, rescale the critic's last layer, if it is linear, so that "
        "the values keep their meaning.",
    )
    fit_actor_rate: bool = setting(
        False,
        BOOLEAN,
        "Raise or lower the actor's learning rate, so that an update's KL is half of target_kl.",
    )
    compile: bool = setting(
        False, BOOLEAN, "Run acting and the loss through torch.compile, with CUDA graphs on a GPU."
    )


@dataclass(frozen=True, kw_only=True)
class ExplorationOptions(Options):
    """The `exploration` settings: action noise and a novelty bonus, to find rare rewards."""

    _prefix = "exploration."
    noise_exponent: Schedule = setting(
        0.0,
        schedule(number(0, 2)),
        "The exponent b of coloured action noise, whose power falls as 1 / f^b: 0 is white, and 1 "
        "is pink.",
    )
    fit_noise: bool = setting(
        False,
        BOOLEAN,
        "Lower the initial standard deviation and ent_coef if action noise costs reward or ends "
        "episodes in the first rollout.",
    )
    novelty: Schedule = setting(
        0.0,
        schedule(number(0)),
        "The size of a bonus for seldom-visited states, relative to the spread of the rewards.",
    )
    only_if_sparse: bool = setting(
        False,
        BOOLEAN,
        "Scale the novelty bonus by how sparse the rewards are, raise it until the run finds a "
        "reward, and steer it toward goals.",
    )
    avoid_stalls: bool = setting(
        False,
        BOOLEAN,
        "Discourage actions that change nothing, which a deterministic policy repeats forever.",
    )


@dataclass(frozen=True, kw_only=True)
class NormalizeOptions(Options):
    """The `normalize` settings: the normalisation of observations, rewards and advantages."""

    _prefix = "normalize."

    observations: bool | Sequence[str] = setting(
        True,
        either(BOOLEAN, list_of(TEXT)),
        "Standardise Box observations that are not images, and clip them at 10; a list names the "
        "keys. With your own networks, true skips integers.",
        defines_policy=True,
    )
    rewards: bool = setting(
        True,
        BOOLEAN,
        "Divide rewards by the standard deviation of the discounted return.",
        defines_policy=True,
    )
    advantages: bool | str = setting(
        True,
        either(BOOLEAN, choice("running")),
        "Standardise advantages in each minibatch; running divides them by their standard "
        "deviation over the recent rollouts instead.",
    )
    frozen: bool = setting(False, BOOLEAN, "Freeze the observation statistics.")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Options):
    """The `evaluation` settings: when, where and how the policy is evaluated."""

    _prefix = "evaluation."

    every: int | None = setting(
        None, optional(integer(1)), "Environment steps between evaluations; null is off."
    )
    n_episodes: int = setting(10, N_EPISODES, "Episodes in one evaluation.")
    env: Any = setting(
        None,
        optional(ParsingRule("an environment", lambda env: env)),
        "The environment to evaluate in, under the same env_options; null is the training one.",
    )
    kwargs: Mapping[str, Any] = setting(
        {},
        KEYWORDS,
        "Keyword arguments for the evaluation environment alone, which override "
        "env_options.kwargs.",
    )
    reuse_envs: bool = setting(
        False, BOOLEAN, "Evaluate in the training environments, which then start new episodes."
    )
    deterministic: bool = setting(True, BOOLEAN, "Take the most likely action instead of sampling.")
    target_return: float | None = setting(
        None, optional(number()), "Stop once an evaluation's mean return reaches this."
    )
    video: bool = setting(True, BOOLEAN, "With W&B, log a video at each evaluation.")


@dataclass(frozen=True, kw_only=True)
class AgentOptions(Options):
    """The `agents` settings, for multi-agent PettingZoo environments."""

    _prefix = "agents."

    groups: Mapping[str, Sequence[str]] | None = setting(
        None,
        optional(_GROUPS),
        "Named groups of agents that each share one actor and critic; null groups the agents with "
        "equal spaces.",
        defines_policy=True,
    )
    critic: str = setting(
        "own",
        choice("own", "central"),
        "What the critic sees: own is the agent's observation; central adds env.state(), or else "
        "every agent's observation.",
        defines_policy=True,
    )
    opponents: str = setting(
        "latest",
        choice("latest", "pool"),
        "The opponents in self-play: latest is the current policy; with pool, half of the "
        "episodes are against frozen earlier policies.",
    )
    fixed: Mapping[str, Any] = setting(
        {},
        _FIXED_POLICIES,
        "Fixed policies that act for the named agents or groups, and never learn.",
    )
    pool_size: int = setting(
        10,
        integer(1),
        "The most policies in the opponent pool. They are frozen at even intervals over "
        "total_timesteps.",
    )


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """All the settings of a run, parsed and validated: the keyword arguments of `PPOModule`."""

    preset: str | None = setting(
        "auto",
        optional(choice("auto")),
        "auto chooses each setting that you leave out; null gives each its plain default.",
    )
    total_timesteps: int = setting(
        1_000_000, integer(1), "The training budget, in environment steps over all processes."
    )
    seed: int | None = setting(
        None,
        optional(integer(0)),
        "Seeds weights, environments and noise; null takes that of seed_everything, or draws one.",
    )
    n_envs: int | None = setting(
        None,
        optional(integer(1)),
        f"Environments in each process; null is {DEFAULT_N_ENVS}, or those of a given instance.",
    )
    n_steps: int = setting(512, integer(1), "Steps of each environment in a rollout.")
    batch_size: int | None = setting(
        64,
        optional(integer(1)),
        "Samples in a minibatch, over all processes; null is the whole rollout.",
    )
    n_epochs: int = setting(10, integer(1), "Epochs of training on each rollout.")
    learning_rate: Schedule = setting(
        (3e-4, 0.0), schedule(number(0)), "Adam's learning rate, which may change over the budget."
    )
    gamma: float = setting(0.99, number(0, 1), "The discount factor.")
    gae_lambda: float = setting(
        0.95, number(0, 1), "GAE's lambda, from one-step TD (0) to Monte Carlo returns (1)."
    )
    clip_range: Schedule | None = setting(
        0.2,
        optional(schedule(number(positive=True))),
        "PPO's epsilon: the probability ratio is clipped this far from 1; null is off.",
    )
    ent_coef: Schedule = setting(0.0, schedule(number(0)), "The weight of the entropy bonus.")
    vf_coef: float = setting(0.5, number(0), "The weight of the value loss.")
    max_grad_norm: float | None = setting(
        0.5,
        optional(number(positive=True)),
        "The gradient of both networks is clipped to this global norm; null is off.",
    )
    target_kl: float | None = setting(
        None,
        optional(number(positive=True)),
        "Stop an update early when a minibatch's KL exceeds 1.5 times this; null is off.",
    )
    engine: str = setting(
        "auto",
        choice("auto", "fused", "torch"),
        "fused runs Numba kernels and torch runs autograd; auto takes fused where it is faster "
        "and would skip none of your own code.",
    )
    init_from: str | None = setting(
        None,
        optional(ParsingRule("a path", os.fspath)),
        "Warm-start a new run from this checkpoint's weights and statistics.",
    )
    demonstrations: Any = setting(
        None,
        optional(DEMONSTRATIONS),
        "Logged steps to clone, or a function or a trained teacher that labels the policy's own "
        "states. PPO then improves on them.",
    )
    constraints: Mapping[str, float] = setting(
        {},
        _CONSTRAINTS,
        "Maps the info key of each cost to a threshold that its mean sum per episode must not "
        "exceed.",
    )
    env_options: EnvOptions = group(EnvOptions)
    network: NetworkOptions = group(NetworkOptions)
    sets: SetOptions = group(SetOptions)
    update: UpdateOptions = group(UpdateOptions)
    exploration: ExplorationOptions = group(ExplorationOptions)
    normalize: NormalizeOptions = group(NormalizeOptions)
    evaluation: EvaluationOptions = group(EvaluationOptions)
    agents: AgentOptions = group(AgentOptions)

    @property
    def step_keys(self) -> tuple[str, ...]:
        """The keys to read from each step's info: `constraints`, `info_keys` and the duration."""
        options = self.env_options
        keys = [*self.constraints, *options.info_keys, options.duration_key]
        return tuple(key for key in dict.fromkeys(keys) if key is not None)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Build `Settings` from those of a module's constructor arguments that are settings.

        Others, such as `env` and a subclass's own, are ignored, and so are those left at `DEFAULT`.
        """
        names = cls.__dataclass_fields__
        return cls(**{k: v for k, v in arguments.items() if k in names and v is not DEFAULT})


GROUPS = tuple(field.name for field in fields(Settings) if "group" in field.metadata)
# The settings that the preset may choose and that the networks are built from.
PRESET_NETWORK_SETTINGS = (
    *("network.hidden_sizes", "network.activation", "network.layer_norm"),
    *("network.log_std_init", "network.censor_actions", "network.share_encoder"),
    "network.shallow_cnn",
)
# Every setting that this or an earlier preset may choose. A resume reads them from its checkpoint.
PRESET_SETTINGS = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda"),
    *("clip_range", "ent_coef", "vf_coef", "max_grad_norm", "target_kl"),
    *PRESET_NETWORK_SETTINGS,
    *("network.max_std", "update.recompute_advantages", "update.average_reward"),
    *("update.fit_horizon", "exploration.noise_exponent", "exploration.novelty"),
    *("exploration.only_if_sparse", "exploration.fit_noise", "update.fit_actor_rate"),
    *("env_options.stagger", "update.bootstrap", "update.time_aware", "update.fit_time_unit"),
    *("env_options.vectorization", "exploration.avoid_stalls", "normalize.advantages"),
    "update.popart",
)
