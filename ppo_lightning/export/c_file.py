"""Writes a policy as one C99 file, which allocates nothing and includes only math.h."""

import math
import re
import string
import textwrap
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces.leaves import MAX_CATEGORIES
from ppo_lightning.errors import PPOError
from ppo_lightning.export.blueprint import Blueprint, Step
from ppo_lightning.export.origin import Origin

# C helper functions. A file gets only those that it calls, since an unused one is a warning.
_FUNCTIONS = {
    "clip": """
static float clip(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
}""",
    "standardize": """
/* The rows of t are the shift, what float rounds off it, the scale, and the two limits. */
static void standardize(const float *x, int n, const float *t, float *y) {
    for (int i = 0; i < n; i++)
        y[i] = clip((x[i] - t[i] - t[n + i]) * t[2 * n + i], t[3 * n + i], t[4 * n + i]);
}""",
    "first_outside": """
/* 1 + the index of the first of the n values from `start` on that is a NaN or outside its limits,
 * or else 0. The limits are m lows and then m highs, where m is n or 1. */
static int first_outside(const float *x, int start, int n, const float *limits, int m) {
    for (int i = 0; i < n; i++) {
        const float *low = m == 1 ? limits : limits + i;
        if (!(x[start + i] >= low[0] && x[start + i] <= low[m])) return 1 + start + i;
    }
    return 0;
}""",
    "best": """
/* The likeliest of the n categories from `start` on that the mask, if there is one, allows. */
static int best(const float *logits, const unsigned char *mask, int start, int n) {
    int found = -1;
    for (int i = 0; i < n; i++)
        if ((!mask || mask[start + i]) && (found < 0 || logits[start + i] > logits[start + found]))
            found = i;
    return found < 0 ? 0 : found;
}""",
    "softmax": """
static void softmax(const float *logits, const unsigned char *mask, int start, int n, float *p) {
    float top = logits[start + best(logits, mask, start, n)], sum = 0;
    for (int i = start; i < start + n; i++)
        sum += p[i] = !mask || mask[i] ? expf(logits[i] - top) : 0;
    for (int i = start; i < start + n; i++) p[i] /= sum;
}""",
}
_LARGEST = float(np.finfo(np.float32).max)


def source_of(blueprint: Blueprint, agent: str | None, probabilities: bool, origin: Origin) -> str:
    """Return the C source of a policy. With `probabilities`, it outputs those too."""
    return _CWriter(blueprint, probabilities).source(function_name(agent), origin)


def function_name(agent: str | None) -> str:
    """Return the C function's name, which includes the agent's so that several can be linked."""
    name = "policy_predict" if agent is None else f"policy_predict_{agent}"
    return re.sub(r"[^\w]", lambda c: f"_{ord(c[0]):x}", name, flags=re.A)


def _precision_error(what: str, step: Step) -> PPOError:
    """Return the error for an observation or action whose values a C float cannot tell apart."""
    return PPOError(
        f"A .c file works in float, which cannot tell the values of {what}{step['path'] or ''} "
        "apart. Subtract an offset in the environment, or export to .py, .onnx or .pt2."
    )


def _number(value: Any) -> str:
    """Format a number as a C float literal, clipped to the finite range of a float."""
    return f"{np.float32(min(max(float(value), -_LARGEST), _LARGEST)):.8e}f"


def _literal(value: str | int) -> str:
    """Format an integer or the user's text as a C literal, in which nothing can act as code."""
    if isinstance(value, int):
        return str(value)
    escaped = re.sub(rb"[^\w .,:/+-]", lambda byte: b"\\%03o" % ord(byte[0]), value.encode())
    return f'"{escaped.decode()}"'


def _is_too_fine(mapping: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether a C float is too coarse for one action dimension.

    It is if rounding would lose an integer, or a thousandth of the policy's range.
    """
    scale, offset, low, high = mapping
    if dtype.kind != "f":
        # Without bounds, its values stay near the offset.
        return bool((max(-low, high) if high - low < 1e15 else abs(offset)) > MAX_CATEGORIES)
    return bool(dtype.itemsize > 4 and abs(offset) * 2**-23 > 1e-3 * scale > 0)


def _leaves(part: Step) -> Iterator[Step]:
    """Yield the description of each part of a possibly nested Dict or Tuple action, in order."""
    for _, child in part.get("parts", ()):
        yield from _leaves(child)
    if "parts" not in part:
        yield part


class _CWriter:
    """Generates the C code of an exported policy: its constant tables and one prediction function.

    It works from a blueprint, which lists the actor's inputs, operations and action decoding.
    """

    def __init__(self, blueprint: Blueprint, probabilities: bool) -> None:
        self._tables: list[str] = []
        self._lines: list[str] = []
        self._legend: list[str] = []
        self._sizes: dict[str, int] = {}
        self._parameters = ["const float *observation", "float *action"]
        self._has_masks = bool(blueprint["mask"] or blueprint["trained_with_masks"])
        if self._has_masks:
            self._parameters.append("const unsigned char *action_mask")
            self._sizes["MASK"] = sum(blueprint["segments"])
            self._legend.append("action_mask: a flag for each category, not 0 where it is allowed")
        starts = self._lay_out_observation(blueprint["inputs"])
        self._emit_status(blueprint["familiar"], starts)
        sizes = [self._emit_inputs(blueprint["inputs"], starts)]
        for step in blueprint["operations"]:
            self._emit_operation(step, sizes)
        if (state := blueprint["state"]) is not None:
            self._emit_copy(f"v{state}[i]", "state[i]", sizes[state])
        self._emit_action(blueprint, f"v{blueprint['outputs'][0]}")
        if probabilities:
            self._emit_probabilities(blueprint["segments"], f"v{blueprint['outputs'][0]}")

    def _emit_probabilities(self, segments: list[int], outputs: str) -> None:
        """Emit the softmax of each categorical action into the `probabilities` parameter."""
        self._parameters.append("float *probabilities")
        self._sizes["PROBABILITIES"], mask = (
            sum(segments),
            "action_mask" if self._has_masks else "0",
        )
        self._legend.append("probabilities: receives the probability of each category")
        for start, size in zip(np.cumsum([0, *segments]), segments, strict=False):
            self._lines.append(f"softmax({outputs}, {mask}, {start}, {size}, probabilities);")

    def _table(self, values: np.ndarray) -> str:
        """Declare `values` as a constant C array, and return its name."""
        kind, show = ("float", _number) if values.dtype.kind == "f" else ("long", str)
        name, numbers = f"table_{len(self._tables)}", ", ".join(map(show, values.ravel()))
        rows = re.sub(r"((?:\S+ ){5}\S+) ", r"\1\n    ", numbers)
        self._tables.append(f"static const {kind} {name}[{values.size}] = {{\n    {rows}\n}};")
        return name

    def _describe(self, array: str, start: int, step: Step) -> int:
        """Note in the C file's header comment which indices of `array` hold one sub-space.

        `array` is the flat observation or action. Return the index where the next sub-space starts.
        Dict keys are the user's text, so they are sanitised to stay inside the comment.
        """
        name = re.sub(r"[^\w.]", "_", ".".join(map(str, step["path"])), flags=re.ASCII)
        stop = start + math.prod(step["shape"])
        self._legend.append(f"{array}[{start}] to [{stop - 1}]: {name or f'the {array}'}")
        return stop

    def _emit_copy(self, source: object, target: str, count: int) -> None:
        """Emit a loop over `i` that assigns the expression `source` to `target`, `count` times."""
        self._lines.append(f"for (int i = 0; i < {count}; i++) {target} = {source};")

    def _lay_out_observation(self, inputs: list[Step]) -> dict[int, int]:
        """Return where each sub-space starts in the flat observation, by its number."""
        starts, size = {}, 0
        for leaf in sorted((step for step in inputs if "number" in step), key=itemgetter("number")):
            starts[leaf["number"]], size = size, self._describe("observation", size, leaf)
        self._sizes["OBSERVATION"] = size
        return starts

    def _emit_status(self, familiar: list[Step], starts: dict[int, int]) -> None:
        """Emit the code that sets `status` from the first unfamiliar value of the observation."""
        self._lines.append("int status = 0;")
        for step in familiar:
            values = f"observation, {starts[step['number']]}, {step['size']}"
            limits = f"{self._table(step['limits'].astype(float))}, {len(step['names'])}"
            self._lines.append(f"if (!status) status = first_outside({values}, {limits});")

    def _emit_inputs(self, inputs: list[Step], starts: dict[int, int]) -> int:
        """Emit the code that fills the network's input array `v0`, and return that array's size."""
        size, filled = sum(step["size"] for step in inputs), 0
        self._lines.append(f"float v0[{size}];")
        for step in inputs:
            self._emit_input(step, starts.get(step.get("number", -1)), filled)
            filled += step["size"]
        return size

    def _emit_input(self, step: Step, read: int | None, filled: int) -> None:
        """Emit the C code that fills one part of the network's input array, from index `filled`.

        If the part comes from the observation, it is read there from index `read`.
        """
        size, target, given = step["size"], f"v0[{filled} + i]", f"observation[{read} + i]"
        start = step.get("start", 0)
        if (
            step.get("needs_float64")
            or abs(np.r_[start, start + step.get("categories", 0)]).max() > MAX_CATEGORIES
        ):
            raise _precision_error("observation", step)
        if step["kind"] == "numbers":
            shift, *rest = step["transform"]
            table = self._table(np.stack([shift, shift - shift.astype(np.float32), *rest]))
            self._lines.append(
                f"standardize(observation + {read}, {size}, {table}, v0 + {filled});"
            )
        elif step["kind"] == "indices":
            self._emit_copy(f"{given} - {self._table(start)}[i]", target, size)
        elif step["kind"] == "state":
            self._parameters.append("float *state")
            self._sizes["STATE"] = size
            self._legend.append(
                "state: the hidden state, which each call updates; 0 at an episode's start"
            )
            self._emit_copy("state[i]", target, size)
        else:
            self._emit_copy(step.get("value", given), target, size)

    def _emit_operation(self, step: Step, sizes: list[int]) -> None:
        """Emit the C code of one network operation, such as a linear layer, from its template.

        `sizes` holds the length of each intermediate array so far, and that of the result is
        appended.
        """
        names: dict[str, object] = {"y": f"v{len(sizes)}", "m": step["size"]}
        for ending, source in zip(("", "2"), step["inputs"], strict=False):
            names |= {f"x{ending}": f"v{source}", f"n{ending}": sizes[source]}
        for name, value in step["arguments"].items():
            is_number = isinstance(value, float)
            names[name] = (
                self._table(value) if np.ndim(value) else _number(value) if is_number else value
            )
        code = string.Template(step["kind"].c.strip()).substitute(names)
        self._lines += f"float {names['y']}[{step['size']}]; /* {step['kind'].__name__} */", code
        sizes.append(step["size"])

    def _emit_action(self, blueprint: Blueprint, outputs: str) -> None:
        """Emit code that turns the network's `outputs` into the deterministic, bounded action."""
        segments, written = blueprint["segments"], 0
        starts, mask = np.cumsum([0, *segments]), "action_mask" if self._has_masks else "0"
        for leaf in _leaves(blueprint["action"]):
            for place, column in enumerate(range(*leaf["columns"]), written):
                if _is_too_fine(blueprint["mapping"][:, column], np.dtype(leaf["dtype"])):
                    raise _precision_error("action", leaf)
                scale, offset, low, high = map(_number, blueprint["mapping"][:, column])
                if column < len(segments):
                    value = (
                        f"best({outputs}, {mask}, {starts[column]}, {segments[column]}) + {offset}"
                    )
                else:
                    mean = f"{outputs}[{starts[-1] + column - len(segments)}]"
                    value = f"clip({mean} * {scale} + {offset}, {low}, {high})"
                    value = value if np.dtype(leaf["dtype"]).kind == "f" else f"rintf({value})"
                self._lines.append(f"action[{place}] = {value};")
            written = self._describe("action", written, leaf)
        self._sizes["ACTION"] = written

    def source(self, function: str, origin: Origin) -> str:
        """Return the whole C file, in which the prediction function is named `function`."""
        body = textwrap.indent("\n".join([*self._lines, "return status;"]), "    ")
        functions = ""
        for name, code in reversed(_FUNCTIONS.items()):
            if f"{name}(" in body + functions:
                functions = f"{code}\n{functions}"
        legend = "".join(
            f" * {line}\n" for line in sorted(self._legend, key=lambda line: line[0] != "o")
        )
        sizes = "".join(f"#define POLICY_{name}_SIZE {n}\n" for name, n in self._sizes.items())
        source = "".join(f"#define POLICY_{k.upper()} {_literal(v)}\n" for k, v in origin.items())
        return (
            "/* A policy that was trained with ppo-lightning. It gives the most likely action.\n"
            " * It returns 0, or 1 + the index of the first value of the observation that is not\n"
            " * finite, or is far outside what training saw. A category is given by its value.\n"
            f" *\n{legend} */\n#include <math.h>\n\n{source}\n{sizes}\n"
            + "\n".join(self._tables)
            + f"\n{functions}\nint {function}({', '.join(self._parameters)}) {{\n{body}\n}}\n"
        )
