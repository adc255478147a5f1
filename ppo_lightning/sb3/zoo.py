"""Converts an entry of the RL Zoo's `ppo.yml` into the arguments of `PPOModule`."""

import difflib
import importlib.util
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppo_lightning.errors import PPOError
from ppo_lightning.sb3.python_text import parse_python
from ppo_lightning.sb3.zoo_ids import locate
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.rules import BOOLEAN, integer, number
from ppo_lightning.settings.yaml_text import read_file

# The defaults of Stable-Baselines3 that differ from ours, for keys that an entry leaves out.
_DEFAULTS = {"n_envs": 1, "n_steps": 2048, "learning_rate": 3e-4}
_RECURRENT_DEFAULTS = _DEFAULTS | {"n_steps": 128, "batch_size": 128}
_OTHER_ALGORITHMS = (
    "a2c",
    "ars",
    "crossq",
    "ddpg",
    "dqn",
    "her",
    "qrdqn",
    "sac",
    "td3",
    "tqc",
    "trpo",
)
# The `policy_kwargs` of RecurrentPPO that describe our LSTM.
_OUR_LSTM = {"enable_critic_lstm": True, "shared_lstm": False, "n_lstm_layers": 1}
_FLAT_MINIGRID = "minigrid.wrappers.FlatObsWrapper"
_COUNTS = ("n_envs", "n_steps", "batch_size", "n_epochs")
_NUMBERS = ("gamma", "gae_lambda", "vf_coef", "max_grad_norm", "target_kl")
_SCHEDULES = ("learning_rate", "clip_range", "ent_coef")
_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
_ATARI_REWARDS = [
    "gymnasium.wrappers.RecordEpisodeStatistics",
    {
        "class_path": "gymnasium.wrappers.ClipReward",
        "init_args": {"min_reward": -1.0, "max_reward": 1.0},
    },
]
_REASONS = {
    "use_sde": "gSDE is not offered, so the noise is Gaussian, from this library's log_std_init",
    "clip_range_vf": "override value_loss to clip the critic's change",
    "activation_fn": "only tanh and relu are offered, so it is tanh",
    "ortho_init": "the initial weights are always orthogonal",
    "features_extractor_class": "give your nn.Module as network.encoder",
    "optimizer_class": "override configure_optimizers",
    "callback": "give a Lightning callback under trainer.callbacks",
    "vec_env_wrapper": "give a wrapper of one environment under env_options.wrappers",
}


def convert(path: str, env: str) -> tuple[dict[str, Any], list[str]]:
    """Convert the entry for `env` in the Zoo file at `path`.

    Return the arguments of `PPOModule`, and a message for each thing that could not be converted.
    """
    algorithm = Path(path).stem
    if algorithm in _OTHER_ALGORITHMS:
        raise PPOError(f"{path} holds the settings of {algorithm.upper()}. Give the Zoo's ppo.yml.")
    entry = _entry_for(env, path)
    policy = str(entry.get("policy", "MlpPolicy"))
    if algorithm == "ppo_lstm" and policy in _POLICIES:
        # That file's default entry names a policy that RecurrentPPO lacks.
        entry["policy"] = policy.replace("Policy", "LstmPolicy")
    conversion = _ZooConversion(entry, env)
    Settings.among(conversion.model)
    return {"preset": None} | conversion.model, conversion.missing


def _entry_for(env: str, path: str) -> dict[str, Any]:
    """Return the Zoo file's entry for `env`, falling back on its `atari` or `default` entry."""
    entries = read_file(path)
    if not isinstance(entries, Mapping) or "model" in entries:
        raise PPOError(f"{path} is not a file of the RL Zoo, which has an entry for each id.")
    fallback = "atari" if locate(env).package == "ale_py" else "default"
    for name in (env, env.rpartition(":")[2], fallback):
        if isinstance(entry := entries.get(name), Mapping):
            return dict(entry)
    close = difflib.get_close_matches(env, list(map(str, entries)), 3, 0.4)
    raise PPOError(f"{path} has no entry for {env}." + f" It has {', '.join(close)}." * bool(close))


def _can_be_found(name: str) -> bool:
    """Return whether the wrapper with this dotted name seems to be installed.

    Only Gymnasium is imported to find out, because importing another package would run its code.
    """
    package = name.partition(".")[0]
    if package != "gymnasium":
        return bool(package.isidentifier() and importlib.util.find_spec(package))
    try:
        return bool(pkgutil.resolve_name(name))
    except (ImportError, AttributeError, ValueError):
        return False


def _mapping(value: Any, key: str) -> dict[str, Any]:
    """Return an entry's value as a dict. It may be a mapping, text such as `dict(a=1)` or None."""
    value = parse_python(value, key) if isinstance(value, str) else value
    if not isinstance(value, Mapping | None):
        raise PPOError(f"{key} must be a mapping, or text such as dict(a=1), not {value!r:.80}.")
    return dict(value or {})


def _reference(name: str, init_args: dict[str, Any]) -> Any:
    """Return a class as a config names it: by its path, with its `init_args` if it has any."""
    return {"class_path": name, "init_args": init_args} if init_args else name


class _ZooConversion:
    """Converts one Zoo entry into module arguments (`model`) and what has no match (`missing`).

    Each step takes its keys out of the entry, and whatever is left is reported as missing.
    """

    def __init__(self, entry: dict[str, Any], env: str) -> None:
        defaults = _RECURRENT_DEFAULTS if "Lstm" in str(entry.get("policy")) else _DEFAULTS
        self._entry, self._env = defaults | entry, locate(env)
        self.missing = list(self._env.missing)
        self._policy = _mapping(self._entry.pop("policy_kwargs", None), "policy_kwargs")
        if "n_timesteps" not in entry:
            raise PPOError(f"The entry for {env} has no n_timesteps.")
        self.model: dict[str, Any] = {
            "env": self._env.id,
            "total_timesteps": integer(1).apply("n_timesteps", self._entry.pop("n_timesteps")),
            **(numbers := self._numbers()),
            "env_options": self._environment(),
            "network": self._network(numbers),
            "update": {"recompute_advantages": False},
            "normalize": self._normalization(),
        }
        self._report_missing(self._entry)
        self._report_missing(self._policy, "policy_kwargs.")

    def _report_missing(self, left: Mapping[str, Any], prefix: str = "") -> None:
        """Report each RL Zoo hyperparameter that is `left` unconverted, with the reason.

        The messages go into `self.missing`. Keys whose value is None are skipped.
        """
        for key, value in left.items():
            if value is not None:
                reason = _REASONS.get(key, "there is no such setting here")
                self.missing.append(f"{prefix}{key} ({value!r:.60}): {reason}.")

    def _numbers(self) -> dict[str, Any]:
        """Return the numeric hyperparameters. A `lin_X` schedule becomes `[X, 0.0]`."""
        found: dict[str, Any] = {}
        for key in [key for key in (*_COUNTS, *_SCHEDULES, *_NUMBERS) if key in self._entry]:
            value = self._entry.pop(key)
            if key in _SCHEDULES and str(value).startswith("lin_"):
                found[key] = [number(0).apply(key, str(value).removeprefix("lin_")), 0.0]
            else:
                rule = integer(1) if key in _COUNTS else number(0)
                found[key] = None if value is None else rule.apply(key, value)
        return found

    def _environment(self) -> dict[str, Any]:
        """Return `env_options`, from the entry's wrappers, keyword arguments and frame stack."""
        entry, given = self._entry, self._entry.pop("env_wrapper", None) or []
        if self._env.package == "minigrid" and not given:
            # No network reads its mission as text, so the Zoo's own entries all flatten it.
            given = _FLAT_MINIGRID
        kwargs = self._env.kwargs | _mapping(entry.pop("env_kwargs", None), "env_kwargs")
        monitor = _mapping(entry.pop("monitor_kwargs", None), "monitor_kwargs")
        keys = monitor.pop("info_keywords", None) or ()
        wrappers: list[Any] = []
        for wrapper in given if isinstance(given, list) else [given]:
            if not isinstance(wrapper, str | Mapping) or (
                isinstance(wrapper, Mapping) and len(wrapper) != 1
            ):
                raise PPOError(
                    f"Each env_wrapper must be one name, with its arguments, not {wrapper!r:.80}."
                )
            ((name, arguments),) = (
                {wrapper: None}.items() if isinstance(wrapper, str) else wrapper.items()
            )
            if name == "stable_baselines3.common.atari_wrappers.AtariWrapper":
                wrappers += self._atari(_mapping(arguments, name), kwargs)
            elif str(name).removeprefix("gym_") == _FLAT_MINIGRID:
                wrappers.append(_FLAT_MINIGRID)
            elif not _can_be_found(str(name)):
                self.missing.append(f"env_wrapper {name!r}: no installed package has it.")
            else:
                wrappers.append(_reference(name, _mapping(arguments, name)))
        options = {
            "kwargs": kwargs,
            "wrappers": wrappers,
            "frame_stack": entry.pop("frame_stack", None),
            # An Atari episode lasts up to 108,000 frames.
            "episode_cutoff": self._env.package == "ale_py" and 27_000,
            "info_keys": [
                key for key in ([keys] if isinstance(keys, str) else keys) if key != "is_success"
            ],
        }
        self._report_missing(monitor, "monitor_kwargs.")
        return {name: value for name, value in options.items() if value}

    def _atari(self, arguments: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return the Gymnasium wrappers that replace `AtariWrapper`. It may add to `kwargs`."""
        shared = ("noop_max", "frame_skip", "screen_size")
        init_args = {key: arguments.pop(key) for key in shared if key in arguments}
        lacks = ["press FIRE"]
        if arguments.pop("terminal_on_life_loss", True):
            lacks.append("end an episode at a lost life")
        if init_args.get("frame_skip") != 1:
            kwargs["frameskip"] = 1
            lacks.append("add its frame skip to the game's own")
        self.missing.append(
            "AtariWrapper: Gymnasium's preprocessing is used instead, which does not "
            f"{', or '.join(lacks)}."
        )
        rewards = _ATARI_REWARDS if arguments.pop("clip_reward", True) else []
        self._report_missing(arguments, "AtariWrapper.")
        return [_reference("gymnasium.wrappers.AtariPreprocessing", init_args), *rewards]

    def _network(self, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `network` settings, from the entry's policy name and `policy_kwargs`."""
        entry, policy = self._entry, self._policy
        name = str(entry.pop("policy", "MlpPolicy"))
        if name.replace("Lstm", "") not in _POLICIES:
            self._report_missing({"policy": name})
        network: dict[str, Any] = {"rescale_actions": False}
        if entry.get("use_sde"):
            # gSDE's `log_std_init` scales a matrix of noise, and would be far too small here.
            policy.pop("log_std_init", None)
        else:
            entry.pop("use_sde", None)
            network["log_std_init"] = policy.pop("log_std_init", 0.0)
        entry.pop("sde_sample_freq", None)
        if policy.get("ortho_init"):
            del policy["ortho_init"]
        activation = str(policy.get("activation_fn", "Tanh")).rpartition(".")[2]
        if activation in ("Tanh", "ReLU"):
            network["activation"] = activation.lower()
            policy.pop("activation_fn", None)
        network |= self._widths(policy.pop("net_arch", [] if name.startswith("Cnn") else [64, 64]))
        shares = BOOLEAN.apply(
            "share_features_extractor", policy.pop("share_features_extractor", True)
        )
        if name.startswith(("Cnn", "Multi")) and "features_extractor_class" not in policy:
            extractor = _mapping(
                policy.pop("features_extractor_kwargs", None), "features_extractor_kwargs"
            )
            key, width = (
                ("features_dim", 512) if name.startswith("Cnn") else ("cnn_output_dim", 256)
            )
            network |= {"image_features": extractor.pop(key, width), "share_encoder": shares}
            self._report_missing(extractor, "features_extractor_kwargs.")
        if "Lstm" in name:
            network |= {"memory": "lstm", "memory_size": policy.pop("lstm_hidden_size", 256)}
            # RecurrentPPO's gradients flow through all of an episode that a minibatch holds.
            sizes = filter(None, (numbers["n_steps"], numbers["batch_size"]))
            network["sequence_length"] = min(sizes, default=1)
            self._policy = {k: v for k, v in policy.items() if (k, v) not in _OUR_LSTM.items()}
            self.missing.append(f"{name}: here the LSTM's output is concatenated with its input.")
        return network

    def _widths(self, net_arch: Any) -> dict[str, Any]:
        """Return the hidden layer sizes of the actor and the critic, from a `net_arch`."""
        if isinstance(net_arch, list) and net_arch and isinstance(net_arch[-1], Mapping):
            # The form before Stable-Baselines3 1.8, whose first layers both networks shared.
            *shared, own = net_arch
            net_arch = {key: [*shared, *own.get(key, [])] for key in ("pi", "vf")}
            self.missing += [f"net_arch: each network gets its own copy of {shared}."] * bool(
                shared
            )
        if not isinstance(net_arch, Mapping):
            return {"hidden_sizes": net_arch}
        self._report_missing(
            {k: v for k, v in net_arch.items() if k not in ("pi", "vf")}, "net_arch."
        )
        actor, critic = net_arch.get("pi", []), net_arch.get("vf", [])
        return {"hidden_sizes": actor} | (
            {} if critic == actor else {"critic_hidden_sizes": critic}
        )

    def _normalization(self) -> dict[str, Any]:
        """Return the `normalize` settings, from the keys `normalize` and `normalize_advantage`."""
        given = self._entry.pop("normalize", False)
        given = parse_python(given, "normalize") if isinstance(given, str) else given
        options = {} if isinstance(given, bool) else _mapping(given, "normalize")
        is_on = given is not False and given is not None
        found = {
            "observations": options.pop("norm_obs", is_on),
            "rewards": options.pop("norm_reward", is_on),
            "advantages": self._entry.pop("normalize_advantage", True),
        }
        self._report_missing(
            {k: v for k, v in options.items() if (k, v) != ("clip_obs", 10)}, "normalize."
        )
        return found
