"""Parses the Python snippets in the RL Zoo's YAML, such as `dict(net_arch=[64])`, into values."""

import ast
from typing import Any

from ppo_lightning.errors import PPOError


def parse_python(text: str, key: str) -> Any:
    """Return the value of a Python snippet without running it. `key` names it in errors.

    A name, such as `nn.ReLU`, becomes that text.
    """
    try:
        return _value_of(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise PPOError(
            f"{key} cannot be read: it may hold only dict(...), names and plain values, since it "
            f"is never run. It is {text!r:.200}."
        ) from error


def _value_of(node: ast.expr) -> Any:
    """Return the value of a syntax node, which may be a literal, a name or a `dict(...)` call."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            if len({keyword.arg for keyword in keywords} - {None}) < len(keywords):
                raise ValueError
            return {keyword.arg: _value_of(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values) if None not in keys:
            return {_value_of(k): _value_of(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value_of(item) for item in items]
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=name):
            return f"{_value_of(owner)}.{name}"
    return ast.literal_eval(node)
