"""The search space of `tune`: the settings that it varies, and the values that it tries."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from ppo_lightning.checkpoint.subclasses import own_parameters
from ppo_lightning.cli.launch.config import entry
from ppo_lightning.errors import PPOError
from ppo_lightning.module import PPOModule
from ppo_lightning.settings.options import GROUPS, Settings
from ppo_lightning.settings.references import holds_unsaved, to_plain
from ppo_lightning.settings.rules import BOOLEAN, fields_of, number
from ppo_lightning.settings.yaml_text import read_file
from ppo_lightning.tools.search.configs import RunConfig

SpaceLike = str | os.PathLike[str] | Mapping[str, Any]
_FORMS = "a list of choices, or {low: ..., high: ...} with an optional log: true"


class OptunaTrial(Protocol):
    """The methods of `optuna.Trial` that a dimension of the search space calls."""

    def suggest_categorical(self, name: str, choices: Sequence[str]) -> Any: ...
    def suggest_int(self, name: str, low: int, high: int, *, log: bool) -> int: ...
    def suggest_float(self, name: str, low: float, high: float, *, log: bool) -> float: ...


@dataclasses.dataclass(frozen=True)
class Choices:
    """A dimension of the search space that takes one of a list of values.

    Each value is held as JSON text, since Optuna stores no lists.
    """

    choices: tuple[str, ...]

    def draw(self, trial: OptunaTrial, name: str) -> Any:
        """Return the value that the trial suggests for the setting `name`."""
        return json.loads(trial.suggest_categorical(name, self.choices))

    def extremes(self) -> list[Any]:
        """Return the values to validate before a search, which are all the choices."""
        return [json.loads(choice) for choice in self.choices]

    def parameter_for(self, value: Any) -> str | None:
        """Return the Optuna parameter that stands for `value`, or None if it is not a choice."""
        wanted = json.loads(json.dumps(value))
        return next((choice for choice in self.choices if json.loads(choice) == wanted), None)


@dataclasses.dataclass(frozen=True)
class NumericRange:
    """A dimension of the search space that takes a number between `low` and `high`.

    `whole` restricts it to integers. Where the setting is a schedule, its `shape` is kept, and the
    number that is drawn is its peak.
    """

    low: float
    high: float
    log: bool
    whole: bool = False
    shape: tuple[float, ...] = ()

    def draw(self, trial: OptunaTrial, name: str) -> Any:
        """Return the value that the trial suggests for the setting `name`."""
        if self.whole:
            return trial.suggest_int(name, int(self.low), int(self.high), log=self.log)
        return self._value(trial.suggest_float(name, self.low, self.high, log=self.log))

    def _value(self, drawn: float) -> Any:
        """Convert a number that Optuna drew into the hyperparameter's value.

        That is the number itself, or for a scheduled hyperparameter, a schedule that peaks at it.
        """
        return [drawn * point for point in self.shape] if self.shape else drawn

    def extremes(self) -> list[Any]:
        """Return the values to validate before a search, which are the two ends of the range."""
        return [self._value(self.low), self._value(self.high)]

    def parameter_for(self, value: Any) -> float | None:
        """Return the Optuna parameter that stands for `value`, or None if it is out of range."""
        value = max(value) if self.shape else value
        return value if isinstance(value, int | float) and self.low <= value <= self.high else None


Space = dict[str, Choices | NumericRange]


def default_space(module: PPOModule) -> dict[str, Any]:
    """Return the default search space for a module, in the form that a user would write.

    It leaves out the settings that cannot apply to the module.
    """
    settings, network = module.settings, module.settings.network
    policies = module.group_policies.values()
    space: dict[str, Any] = {
        "learning_rate": {"low": 5e-5, "high": 3e-3, "log": True},
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
        "gae_lambda": {"low": 0.8, "high": 0.99},
        "n_steps": sorted({max(settings.n_steps * quarters // 4, 1) for quarters in (1, 2, 4, 8)}),
        "batch_size": [64, 128, 256, 512],
        "n_epochs": [4, 10],
    }
    if any(policy.layout.actions.segments for policy in policies):
        space["ent_coef"] = [0.0, 0.003, 0.01, 0.03]
    if settings.init_from:
        return space
    if any(len(policy.actor.log_std) for policy in policies):
        space["network.log_std_init"] = {"low": -1.5, "high": 0.0}
    if network.hidden_sizes and (network.actor is None or network.critic is None):
        space["network.hidden_sizes"] = [[64, 64], [128, 128]]
        space["network.activation"] = ["tanh", "relu"]
    return space


def read_space(source: SpaceLike | None, config: RunConfig, module: PPOModule) -> Space:
    """Read a search space from a file or a mapping, or take the default one for None.

    Each choice, and each end of a range, is validated as a setting of `config`.
    """
    place = "The space" if source is None or isinstance(source, Mapping) else os.fspath(source)
    if source is None:
        source = default_space(module)
    written = source if isinstance(source, Mapping) else read_file(os.fspath(source))
    if not (isinstance(written, Mapping) and written):
        raise PPOError(f"{place} must give, for the name of each setting, {_FORMS}.")
    space: Space = {}
    for name, form in _entries(written):
        try:
            if name in ("seed", "env", *space):
                raise PPOError("it is given twice." if name in space else "it cannot be tuned.")
            space[name] = _dimension(name, form, entry(module.hparams, name), type(module))
            for value in space[name].extremes():
                config.changed({name: value}).settings()
        except PPOError as error:
            raise PPOError(f"{place} cannot vary {name}: {error}") from error
    return space


def _entries(written: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting's dotted name and its choices or range. Names may be dotted or nested."""
    for key, form in written.items():
        name = f"{prefix}{key}".removeprefix("model.")
        is_group = name in ("model", *GROUPS, "env_options.kwargs")
        if is_group and isinstance(form, Mapping):
            yield from _entries(form, f"{name}.")
        else:
            yield name, form


def _dimension(name: str, form: Any, start: Any, cls: type) -> Choices | NumericRange:
    """Build one dimension from `form`, which is a list of choices or `{low, high, log}`.

    `start` is the setting's value in the starting config, and `cls` is the module's class.
    """
    if isinstance(form, list | tuple) and form:
        if holds_unsaved(plain := to_plain(form)):
            raise PPOError("a choice must be a value that YAML can hold. Name code by its path.")
        return Choices(tuple(dict.fromkeys(map(json.dumps, plain))))
    if not (isinstance(form, Mapping) and {"low", "high"} <= form.keys() <= {"low", "high", "log"}):
        raise PPOError(f"it needs {_FORMS}, not {form!r:.80}.")
    low, high = (number().apply(end, form[end]) for end in ("low", "high"))
    log = BOOLEAN.apply("log", form.get("log", False))
    if low >= high or (log and low <= 0):
        raise PPOError("low must be below high, and above 0 where log is true.")
    is_schedule = isinstance(start, list | tuple) and max(start, default=0) > 0
    if is_schedule and name in ("learning_rate", "clip_range", "ent_coef"):
        return NumericRange(low, high, log, shape=tuple(point / max(start) for point in start))
    if field := dict(fields_of(Settings)).get(name):
        whole = field.metadata["rule"].expects.startswith("a whole number")
    else:
        annotation = getattr(own_parameters(cls).get(name), "annotation", None)
        is_float = annotation in (float, "float") or isinstance(start, float)
        whole = not is_float and all(type(form[end]) is int for end in ("low", "high"))
    return NumericRange(low, high, log, whole)
