"""Parsing rules for settings, and `Options`, the dataclass that applies them to its fields.

A rule turns a value as the user typed it into a clean value, or into one clear error message.
"""

import dataclasses
import difflib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ppo_lightning.errors import PPOError


class DecimalPointNumber(float):
    """A float that was written like 100.000, where the point may be a thousands separator.

    That is a hundred to some people and a hundred thousand to others, so `integer` rejects it.
    """

    PATTERN = re.compile(r"[1-9]\d{0,2}\.\d{3}")


class _AmbiguousError(ValueError):
    """Raised for an integer that was written like 100.000, which can be read in two ways."""

    pass


class ParsingRule(NamedTuple):
    """Validates and converts the value of a setting.

    `parse` returns the cleaned value, or raises if the value is invalid. `expects` describes the
    valid values, for error messages and `--help`.
    """

    expects: str
    parse: Callable[[Any], Any]
    # A checkpoint stores code by its name, and imports it only with the user's permission.
    names_code: bool = False

    def apply(self, name: str, value: Any) -> Any:
        """Return the parsed `value`, or raise a `PPOError` saying what setting `name` expects."""
        try:
            return self.parse(value)
        except PPOError:
            raise
        except _AmbiguousError as error:
            raise PPOError(f"{name}: {error}") from None
        except (TypeError, ValueError, OverflowError):
            raise PPOError(f"{name} must be {self.expects}, not {_shown(value)}.") from None


def _shown(value: Any) -> str:
    """Return a value's `repr` for an error message, cut to 200 characters."""
    try:
        return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."
    except ValueError:
        return "a number of thousands of digits"


def require(condition: object) -> None:
    """Raise a bare `ValueError` unless `condition` holds. `ParsingRule.apply` adds the message."""
    if not condition:
        raise ValueError


def number(
    low: float = -math.inf, high: float = math.inf, *, positive: bool = False
) -> ParsingRule:
    """Return a parser for a setting that is a finite number from `low` to `high`.

    With `positive`, it must also be above 0.
    """

    def parse(value: Any) -> float:
        require(not isinstance(value, bool))
        parsed = float(value)
        require(math.isfinite(parsed) and low <= parsed <= high and (parsed > 0 or not positive))
        return parsed

    if high < math.inf:
        return ParsingRule(f"a number from {low:g} to {high:g}", parse)
    if low > -math.inf:
        return ParsingRule(f"a number of {low:g} or more", parse)
    return ParsingRule("a number above 0" if positive else "a finite number", parse)


def integer(low: float = -math.inf, high: float = math.inf) -> ParsingRule:
    """Return a parser for a setting that is a whole number from `low` to `high`, such as 1e6."""

    def parse(value: Any) -> int:
        text = f"{value:.3f}" if isinstance(value, DecimalPointNumber) else value
        if isinstance(text, str) and DecimalPointNumber.PATTERN.fullmatch(text):
            raise _AmbiguousError(
                f"is {text} meant as {float(text):g} or as {text.replace('.', '')}? It is "
                "ambiguous, so write the whole number without a point."
            )
        parsed = number(low, high).parse(value)
        require(parsed.is_integer())
        return int(value if isinstance(value, int | np.integer) else parsed)

    if high < math.inf:
        return ParsingRule(f"a whole number from {low:,} to {high:,}", parse)
    return ParsingRule("a whole number" + f" of {low} or more" * (low > -math.inf), parse)


def instance_of(expects: str, *types: Any) -> ParsingRule:
    """Return a parser for a setting that is an instance of any of `types`, kept unchanged."""

    def parse(value: Any) -> Any:
        require(isinstance(value, types))
        return value

    return ParsingRule(expects, parse)


def choice(*options: str) -> ParsingRule:
    """Return a parser for a setting that is one of the lower-case `options`, typed in any case."""
    return ParsingRule(
        f"one of {', '.join(options)}", lambda value: options[options.index(str(value).lower())]
    )


def optional(rule: ParsingRule) -> ParsingRule:
    """Return a parser for a setting that is None, "none", or whatever the parser `rule` accepts."""

    def parse(value: Any) -> Any:
        # YAML reads Python's spelling of null as text.
        is_null = value is None or (isinstance(value, str) and value.lower() == "none")
        return None if is_null else rule.parse(value)

    return ParsingRule(f"{rule.expects}, or null", parse, rule.names_code)


def list_of(rule: ParsingRule, longest: float = math.inf) -> ParsingRule:
    """Return a parser for a setting that is a list of at most `longest` items.

    Each item is parsed by `rule`, and the result is a tuple.
    """

    def parse(values: Any) -> tuple[Any, ...]:
        require(isinstance(values, list | tuple) and len(values) <= longest)
        return tuple(rule.parse(value) for value in values)

    limit = f" of at most {longest:,} items," * (longest < math.inf)
    return ParsingRule(
        f"a list{limit} in which each item is {rule.expects}", parse, rule.names_code
    )


def either(first: ParsingRule, second: ParsingRule) -> ParsingRule:
    """Return a parser for a setting that tries the parser `first`, and `second` if that fails."""

    def parse(value: Any) -> Any:
        try:
            return first.parse(value)
        except (TypeError, ValueError):
            return second.parse(value)

    names_code = first.names_code or second.names_code
    return ParsingRule(f"{first.expects}, or {second.expects}", parse, names_code)


def points(rule: ParsingRule, may_touch_0: bool = True) -> ParsingRule:
    """Return a parser for a setting that is a constant, or two or more values of a schedule.

    The values are evenly spaced over training. `rule` checks the constant or each value. With
    `may_touch_0`, it checks only the largest value, and the others need only be 0 or more.
    """

    def parse(value: Any) -> float | tuple[float, ...]:
        if not isinstance(value, list | tuple):
            return float(rule.parse(value))
        parsed = list_of(number(0) if may_touch_0 else rule).parse(value)
        require(len(parsed) > 1)
        rule.parse(max(parsed))
        return parsed

    return ParsingRule(f"{rule.expects}, or evenly spaced points such as [start, end]", parse)


BOOLEAN = instance_of("true or false", bool)
TEXT = instance_of("text", str)
KEYWORDS = ParsingRule("a mapping of names to values", lambda value: {**value})


def setting(default: Any, rule: ParsingRule, explanation: str, defines_policy: bool = False) -> Any:
    """Declare one setting as a dataclass field of `Options`. `explanation` is its `--help` text.

    Set `defines_policy` if the same weights would be a different policy under another value.
    """
    metadata = {"rule": rule, "help": explanation, "defines_policy": defines_policy}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def group(options: type["Options"]) -> Any:
    """Declare a field of `Options` that holds a nested group of settings, such as `network`."""
    metadata = {"rule": ParsingRule("", options.parse), "group": options}
    return dataclasses.field(default_factory=options, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The base class of the frozen dataclasses that hold settings.

    On construction, it parses each field with that field's rule, and records which fields were
    given explicitly.
    """

    # A slot, so that `vars` gives the settings alone.
    __slots__ = ("_given",)
    _prefix: ClassVar[str] = ""

    def __new__(cls, *args: Any, **given: Any) -> Self:
        # A dataclass cannot tell a value that was given from a default that equals it.
        object.__setattr__(options := super().__new__(cls), "_given", tuple(given))
        return options

    def given_values(self) -> dict[str, Any]:
        """Return the fields that were passed to the constructor explicitly, by name."""
        return {name: getattr(self, name) for name in self._given}  # type: ignore[attr-defined]

    def was_given(self, name: str) -> bool:
        """Return whether the setting with this dotted name was given explicitly."""
        head, _, tail = name.partition(".")
        return head in self.given_values() and (not tail or getattr(self, head).was_given(tail))

    def changed(self, values: Mapping[str, Any]) -> Self:
        """Return a copy in which `values`, keyed by dotted names, replace those settings."""
        given = self.given_values()
        for name, value in values.items():
            head, _, tail = name.partition(".")
            inner = given.get(head, getattr(self, head))
            given[head] = inner.changed({tail: value}) if tail else value
        return type(self)(**given)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields that were given, so that `was_given` stays the same."""
        return functools.partial(type(self), **self.given_values()), ()

    def __deepcopy__(self, memo: object) -> Self:
        """Return `self`, which is immutable and may hold an environment that must not be copied."""
        return self

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            rule = field.metadata["rule"]
            cleaned = rule.apply(self._prefix + field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, cleaned)

    @classmethod
    def parse(cls, given: Any) -> Self:
        """Return these options from an instance, a mapping of fields, or None for the defaults."""
        if isinstance(given, cls):
            return given
        names = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(given, Mapping | None):
            raise PPOError(
                f"{cls._prefix[:-1]} must be a mapping with any of {', '.join(names)}, "
                f"not {given!r}."
            )
        for name in given or {}:
            if name not in names:
                raise unknown_setting(f"{cls._prefix}{name}", [cls._prefix + n for n in names])
        return cls(**given or {})


def fields_of(
    options: type[Options], prefix: str = ""
) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Yield the dotted name and the dataclass field of every setting, including those in groups."""
    for field in dataclasses.fields(options):
        if "group" in field.metadata:
            yield from fields_of(field.metadata["group"], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def unknown_setting(name: str, known: list[str]) -> PPOError:
    """Return the error for an unknown setting, with the closest `known` name or all of them."""
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(known)}."
    return PPOError(f"There is no setting {name}. {advice}")
