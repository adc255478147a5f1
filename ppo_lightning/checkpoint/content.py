"""Converts a module's arguments and spaces to the plain values in a checkpoint, and back."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

from ppo_lightning.checkpoint.migrations import FORMAT_VERSION, SECTION
from ppo_lightning.envs.making.source import env_to_plain
from ppo_lightning.envs.spaces.leaves import EnvSpaces, MultiAgentSpaces, describe, rebuild
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.logged_steps import LoggedSteps, TeacherSnapshot, as_a_copy
from ppo_lightning.settings.options import GROUPS, EvaluationOptions, Settings
from ppo_lightning.settings.references import (
    UnusableReference,
    holds_unsaved,
    not_saved,
    reference_to_plain,
    to_plain,
    vet,
)
from ppo_lightning.settings.rules import Options, fields_of
from ppo_lightning.update.preset import stored_values

_NAMING_CODE = [name for name, field in fields_of(Settings) if field.metadata["rule"].names_code]
_WRAPPERS, _ENVS = "env_options.wrappers", ("env", "evaluation.env")
_PLAYERS, _DEMONSTRATIONS = "agents.fixed", "demonstrations"
# The preset turns each switch on only if these settings are left out, because it alters them.
SWITCHES = {
    "update.fit_actor_rate": ("learning_rate",),
    "exploration.fit_noise": ("ent_coef", "network.log_std_init"),
    "update.fit_horizon": ("gamma", "gae_lambda"),
    "update.fit_time_unit": ("gamma",),
    "exploration.only_if_sparse": ("exploration.novelty",),
}


def plain_arguments(arguments: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the arguments of `PPOModule` as plain values that a checkpoint can store.

    A class or a function is stored as the name that imports it.
    """
    plain: dict[str, Any] = {}
    for key, value in arguments.items():
        name = prefix + key
        if name in GROUPS:
            plain[key] = plain_arguments(_fields(value), f"{name}.")
        elif name in _ENVS:
            plain[key] = env_to_plain(value)
        elif name == _WRAPPERS:
            plain[key] = [reference_to_plain(wrapper) for wrapper in value]
        elif name == _PLAYERS:
            plain[key] = {agent: reference_to_plain(player) for agent, player in value.items()}
        elif name == _DEMONSTRATIONS and isinstance(
            data := as_a_copy(value), LoggedSteps | TeacherSnapshot
        ):
            plain[key] = data.to_plain()
        elif name in (*_NAMING_CODE, _DEMONSTRATIONS):
            plain[key] = reference_to_plain(value)
        else:
            plain[key] = to_plain(value)
    return plain


def section(
    state: RunState, spaces: EnvSpaces | MultiAgentSpaces, precision: str
) -> dict[str, Any]:
    """Return the library's section of a checkpoint: format, spaces, run state and precision."""
    return {
        "format_version": FORMAT_VERSION,
        "spaces": _describe(spaces),
        "run": state.to_plain(),
        "precision": precision,
    }


def _describe(spaces: EnvSpaces | MultiAgentSpaces) -> Any:
    """Return an environment's spaces as plain values, which `stored_spaces` reads back."""
    if isinstance(spaces, EnvSpaces):
        return [describe(space) for space in spaces]
    return {
        "agents": {agent: _describe(own) for agent, own in spaces.agents.items()},
        "state": None if spaces.state is None else describe(spaces.state),
        "takes_turns": spaces.takes_turns,
    }


def stored_spaces(checkpoint: Mapping[str, Any]) -> EnvSpaces | MultiAgentSpaces:
    """Return the observation and action spaces that a checkpoint was trained on."""
    if not isinstance(stored := checkpoint[SECTION]["spaces"], Mapping):
        return EnvSpaces(*map(rebuild, stored))
    agents = {agent: EnvSpaces(*map(rebuild, own)) for agent, own in stored["agents"].items()}
    return MultiAgentSpaces(
        agents, stored["state"] and rebuild(stored["state"]), stored["takes_turns"]
    )


def stored_arguments(
    checkpoint: Mapping[str, Any], given: Mapping[str, Any], allow_import: Collection[str]
) -> dict[str, Any]:
    """Return a checkpoint's arguments for `PPOModule`, overridden by those `given`.

    A group of settings is overridden field by field. Stored code that `allow_import` does not allow
    is replaced by a placeholder that raises if it is needed.
    """
    allowed = [allow_import] if isinstance(allow_import, str) else allow_import
    stored = vetted(checkpoint["hyper_parameters"], allowed)
    for name, value in given.items():
        stored[name] = stored[name] | _given_fields(value) if name in GROUPS else value
    heads = {name.partition(".")[0] for key, own in SWITCHES.items() for name in (key, *own)}
    named = Settings.among({head: given[head] for head in heads & given.keys()})
    for group, switch in (name.split(".") for name in overruled_switches(checkpoint, named)):
        stored[group][switch] = False
    lost = [key for key, value in stored["env_options"]["kwargs"].items() if holds_unsaved(value)]
    if lost and "env" not in given:
        error = not_saved(f"env_options.kwargs.{lost[0]}")
        stored["env"] = UnusableReference(checkpoint["hyper_parameters"]["env"], error)
    evaluation = stored["evaluation"]
    for key in [key for key, value in evaluation["kwargs"].items() if holds_unsaved(value)]:
        evaluation["env"] = UnusableReference(
            to_plain(evaluation["env"]), not_saved(f"evaluation.kwargs.{key}")
        )
    # The checkpoint's own weights are the ones that count.
    return stored | {"init_from": None}


def overruled_switches(
    checkpoint: Mapping[str, Any], settings: Settings, left_open: Collection[str] = ()
) -> list[str]:
    """Return the automatic-tuning options to turn off, so that values given on loading hold.

    For example, `update.fit_actor_rate` adapts the learning rate, so a new `learning_rate` turns it
    off. An option that the user set explicitly is never returned. A value is new if it was given in
    `settings` and differs from the checkpoint's. `left_open` names the settings that the library's
    preset filled in, which do not count as given.
    """
    stored = checkpoint["hyper_parameters"]

    def is_given(name: str) -> bool:
        return settings.was_given(name) and name not in left_open

    return [
        switch
        for switch, altered in SWITCHES.items()
        if stored["preset"]
        and not (is_given(switch) or switch in checkpoint[SECTION]["run"]["given_switches"])
        and any(
            is_given(name) and reference_to_plain(attrgetter(name)(settings)) != value
            for name, value in stored_values(stored, altered).items()
        )
    ]


def evaluation_under(
    checkpoint: Mapping[str, Any], given: Mapping[str, Any], allow_import: Collection[str]
) -> EvaluationOptions | None:
    """Return `evaluation` settings that make a loaded policy run in the user's new environment.

    A checkpoint's `evaluation.env` and `evaluation.kwargs` would take precedence over the `env` and
    `env_options` that are `given` on loading, so those that conflict are dropped. Returns None if
    none conflict.
    """
    stored = checkpoint["hyper_parameters"]["evaluation"]
    options = _given_fields(given.get("env_options"))
    named = set(options.get("kwargs", ()))
    if options.get("max_episode_steps"):
        named.add("max_episode_steps")
    changes: dict[str, Any] = {
        "kwargs": {k: v for k, v in stored["kwargs"].items() if k not in named}
    }
    if (env := given.get("env")) is not None:
        # An instance takes no keywords.
        is_made = isinstance(env, str) or callable(env)
        changes = {"env": None, "kwargs": changes["kwargs"] if is_made else {}}
    own = _given_fields(given.get("evaluation"))
    if all(name in own or value == stored[name] for name, value in changes.items()):
        return None
    arguments = stored_arguments(checkpoint, {"evaluation": changes | own}, allow_import)
    return EvaluationOptions.parse(arguments["evaluation"])


def vetted(
    stored: Mapping[str, Any], allow_import: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Return a checkpoint's settings, made safe against importing code that the user distrusts.

    A reference to code outside the modules listed in `allow_import` becomes a placeholder that
    raises on use.
    """
    usable = dict(stored)
    for key, value in stored.items():
        name = prefix + key
        if name in GROUPS:
            usable[key] = vetted(value, allow_import, f"{name}.")
        elif name == _WRAPPERS:
            usable[key] = [vet(wrapper, name, allow_import) for wrapper in value]
        elif name == _PLAYERS:
            usable[key] = {
                agent: one if isinstance(one, str) else vet(one, name, allow_import)
                for agent, one in value.items()
            }
        elif name in (*_ENVS, *_NAMING_CODE) or (
            name == _DEMONSTRATIONS and not isinstance(value, str)
        ):
            usable[key] = vet(value, name, allow_import)
    return usable


def _fields(group: Any) -> dict[str, Any]:
    """Return all fields of a group of settings, which may be a dataclass, a dict or None."""
    return vars(group) if isinstance(group, Options) else dict(group or {})


def _given_fields(group: Any) -> dict[str, Any]:
    """Return the values that the user set explicitly in a group of settings, such as `network`.

    A dataclass's defaults are left out, so that they do not override a checkpoint's values.
    """
    return group.given_values() if isinstance(group, Options) else dict(group or {})
