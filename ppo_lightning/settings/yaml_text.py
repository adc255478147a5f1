"""Loads YAML for config files and for the values of flags, with size limits and clear errors.

Numbers are read as people mean them: 1e6 is a number, and 0100 is a hundred.
"""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.rules import DecimalPointNumber

# The limits apply with aliases expanded. Within them, reading takes about a second at most.
MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH, MAX_DIGITS = 500_000, 20_000, 32, 100

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 0100 as octal, 1:30 in base 60, and 1e6 as text.
_NUMBERS = {
    "int": r"[-+]?(?:\d[\d_]*|0x[\da-fA-F_]+)$",
    "float": r"[-+]?(?:(?:\d[\d_]*(?:\.[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF))$"
    r"|\.(?:nan|NaN|NAN)$",
}


class YamlSizeLimit:
    """Counts the values and characters read from a YAML document, and enforces the size limits.

    It raises `PPOError` as soon as a limit is exceeded. `name` is the document's name in that
    error.
    """

    def __init__(self, name: str) -> None:
        self.name, self.values, self.characters = name, 0, 0

    def add(self, values: int = 0, characters: int = 0, depth: int = 0) -> None:
        """Count a YAML document's values and characters, and raise if it is too large or deep."""
        self.values, self.characters = self.values + values, self.characters + characters
        self.require(depth <= MAX_DEPTH, f"{MAX_DEPTH} levels of nesting")
        self.require(self.values <= MAX_VALUES, f"{MAX_VALUES:,} values")
        self.require(self.characters <= MAX_CHARACTERS, f"{MAX_CHARACTERS:,} characters")

    def require(self, is_within: bool, limit: str) -> None:
        """Raise `PPOError`, saying that a YAML document exceeds `limit`, unless `is_within`."""
        if not is_within:
            raise PPOError(
                f"{self.name} is past the limit of {limit}. An alias counts as all that it "
                "stands for. Keep large data in a file that your own code reads."
            )


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that limits the document's size and rejects duplicate keys.

    Unlike PyYAML's own, it reads 1e6 as a number and 0100 as decimal, and leaves dates as text.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            *(pair for pair in pairs if pair[0].removeprefix(_TAG) not in (*_NUMBERS, "timestamp")),
            *((_TAG + kind, re.compile(pattern)) for kind, pattern in _NUMBERS.items()),
        ]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, name: str) -> None:
        YamlSizeLimit(name).add(characters=len(text))
        super().__init__(text)
        self.name = name
        self._size, self._depth, self._deepest = YamlSizeLimit(name), 0, 0
        # The values, characters and levels of each anchor that is complete.
        self._anchored: dict[str, tuple[int, int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose the next node, and count it toward the size limits with aliases expanded."""
        event, size = self.peek_event(), self._size
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An alias within its own anchor nests without end.
            values, characters, levels = self._anchored.get(event.anchor, (0, 0, MAX_DEPTH + 1))
            self._deepest = max(self._deepest, self._depth + levels)
            size.add(values, characters, self._deepest)
            return node
        values, characters, deepest, depth = (
            size.values,
            size.characters,
            self._deepest,
            self._depth,
        )
        self._deepest = self._depth = depth + isinstance(event, yaml.CollectionStartEvent)
        size.add(1, len(getattr(event, "value", "")), self._depth)
        node = super().compose_node(parent, index)
        if node and node.tag.removeprefix(_TAG) in _NUMBERS:
            size.require(len(node.value) <= MAX_DIGITS, f"{MAX_DIGITS} digits in a number")
        if event.anchor:
            added = size.values - values, size.characters - characters
            self._anchored[event.anchor] = *added, self._deepest - depth
        self._depth, self._deepest = depth, max(deepest, self._deepest)
        return node

    def construct_yaml_int(self, node: Any) -> int:
        """Read an integer as decimal, or as hexadecimal after 0x, but never as octal."""
        text = node.value.replace("_", "")
        return int(text, 16 if "x" in text else 10)

    def construct_yaml_float(self, node: Any) -> float:
        """Read a float, as a `DecimalPointNumber` if it is written like 100.000."""
        if DecimalPointNumber.PATTERN.fullmatch(node.value):
            return DecimalPointNumber(node.value)
        return super().construct_yaml_float(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        """Read a mapping, and raise `YAMLError` if a key is given twice."""
        lines: dict[tuple[str, str], int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                line = key.start_mark.line + 1
                if (key.tag, key.value) in lines:
                    raise yaml.YAMLError(
                        f"{key.value!r} is given twice, on lines {lines[key.tag, key.value]} and "
                        f"{line}. Join the two, or remove one."
                    )
                lines[key.tag, key.value] = line
        return super().construct_mapping(node, deep)

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"{_TAG}int": construct_yaml_int,
        f"{_TAG}float": construct_yaml_float,
        # Lightning's hparams.yaml marks its tuples.
        f"{_TAG}python/tuple": yaml.SafeLoader.construct_sequence,
    }


def _load(text: str, name: str) -> Any:
    """Parse one YAML document. Raises `YAMLError` if it is invalid, or `PPOError` if too large."""
    try:
        return _Loader(text, name).get_single_data()
    except PPOError:
        raise
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        # PyYAML raises these for a value that does not match its tag, such as `!!int many`.
        raise yaml.YAMLError(f"a value does not suit its type ({error})") from error


def parse_value(text: str, name: str = "The value") -> Any:
    """Parse a flag's value as YAML, as in a config file. Invalid YAML is returned as plain text."""
    try:
        return _load(text, name)
    except yaml.YAMLError:
        return text


def read_file(path: str | Path) -> Any:
    """Return the parsed contents of a UTF-8 YAML file, or raise `PPOError` with the cause."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            return _load(file.read(MAX_CHARACTERS + 1), str(path))
    except UnicodeDecodeError as error:
        raise PPOError(f"{path} is not UTF-8 text; save it as UTF-8 ({error}).") from error
    except OSError as error:
        raise PPOError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise PPOError(f"{path} cannot be read as YAML: {error}") from error
