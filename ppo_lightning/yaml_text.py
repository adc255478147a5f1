"""YAML as people type it: the one loader for configs and for the values of flags."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.errors import PPOError
from ppo_lightning.validation import PointedNumber

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 0100 as octal, 1:30 in base 60, and 1e6 as text.
_NUMBERS = {
    "int": r"[-+]?(?:\d[\d_]*|0x[\da-fA-F_]+)$",
    "float": r"[-+]?(?:(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF))$"
    r"|\.(?:nan|NaN|NAN)$",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            *(pair for pair in pairs if pair[0].removeprefix(_TAG) not in (*_NUMBERS, "timestamp")),
            *((_TAG + kind, re.compile(pattern)) for kind, pattern in _NUMBERS.items()),
        ]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_yaml_int(self, node: Any) -> int:
        text = node.value.replace("_", "")
        return int(text, 16 if "x" in text else 10)

    def construct_yaml_float(self, node: Any) -> float:
        if PointedNumber.PATTERN.fullmatch(node.value):
            return PointedNumber(node.value)
        return super().construct_yaml_float(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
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


def parse_value(text: str) -> Any:
    """What `text` would mean in a config. If that is nothing, it is only text."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text


def read_file(path: str | Path) -> Any:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            return yaml.load(file, _Loader)
    except UnicodeDecodeError as error:
        raise PPOError(f"{path} is not UTF-8 text; save it as UTF-8 ({error}).") from error
    except OSError as error:
        raise PPOError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise PPOError(f"{path} cannot be read as YAML: {error}") from error
