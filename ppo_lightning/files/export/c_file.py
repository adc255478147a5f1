"""The policy as one C99 file, which allocates nothing and includes only math.h."""

import math
import re
import textwrap
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from ppo_lightning.envs.spaces import MAX_CATEGORIES
from ppo_lightning.errors import PPOError
from ppo_lightning.files.export.blueprint import Blueprint, Step

# A file gets only those that it calls, since an unused one is a warning.
_FUNCTIONS = {
    "clip": """
static float clip(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
}""",
    "standardize": """
/* The rows of t are the shift, the scale, and the two limits. */
static void standardize(const float *x, int n, const float *t, float *y) {
    for (int i = 0; i < n; i++)
        y[i] = clip((x[i] - t[i]) * t[n + i], t[2 * n + i], t[3 * n + i]);
}""",
    "one_hot": """
static void one_hot(float index, int n, float *y) {
    for (int i = 0; i < n; i++) y[i] = index == (float)i;
}""",
    "linear": """
static void linear(const float *w, const float *b, int n, int m, const float *x, float *y) {
    for (int j = 0; j < m; j++) {
        float sum = 0;
        for (int i = 0; i < n; i++) sum += w[(long)j * n + i] * x[i];
        y[j] = sum + b[j];
    }
}""",
    "sigmoid": """
static float sigmoid(float x) {
    return 0.5f + 0.5f * tanhf(0.5f * x);
}""",
    "lstm": """
/* a and b are the gates' inputs from the observation and from the state. */
static void lstm(const float *a, const float *b, int n, float *state, float *y) {
    for (int i = 0; i < n; i++) {
        float kept = sigmoid(a[n + i] + b[n + i]) * state[n + i];
        state[n + i] = kept + sigmoid(a[i] + b[i]) * tanhf(a[2 * n + i] + b[2 * n + i]);
        y[i] = state[i] = sigmoid(a[3 * n + i] + b[3 * n + i]) * tanhf(state[n + i]);
    }
}""",
    "gru": """
/* a and b are the gates' inputs from the observation and from the state. */
static void gru(const float *a, const float *b, int n, float *state, float *y) {
    for (int i = 0; i < n; i++) {
        float keep = sigmoid(a[n + i] + b[n + i]);
        float fresh = tanhf(a[2 * n + i] + sigmoid(a[i] + b[i]) * b[2 * n + i]);
        y[i] = state[i] = (1 - keep) * fresh + keep * state[i];
    }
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
}
_LARGEST = float(np.finfo(np.float32).max)


def source_of(blueprint: Blueprint, agent: str | None) -> str:
    """An agent's function has its name, so that the files of several can be linked together."""
    name = "policy_predict" if agent is None else f"policy_predict_{agent}"
    return _Writer(blueprint).source(
        re.sub(r"[^\w]", lambda c: f"_{ord(c[0]):x}", name, flags=re.A)
    )


def _too_fine(what: str, step: Step) -> PPOError:
    return PPOError(
        f"A .c file works in float, which cannot tell the values of {what}{step['path'] or ''} "
        "apart. Subtract an offset in the environment, or export to .py, .onnx or .pt2."
    )


def _number(value: Any) -> str:
    return f"{np.float32(min(max(float(value), -_LARGEST), _LARGEST)):.8e}f"


def _is_too_fine(mapping: np.ndarray, dtype: np.dtype) -> bool:
    """Whether float would round away an integer, or a thousandth of the policy's range."""
    scale, offset, low, high = mapping
    if dtype.kind != "f":
        # Without bounds, its values stay near the offset.
        return bool((max(-low, high) if high - low < 1e15 else abs(offset)) > MAX_CATEGORIES)
    return bool(dtype.itemsize > 4 and abs(offset) * 2**-23 > 1e-3 * scale > 0)


def _leaves(part: Step) -> Iterator[Step]:
    for _, child in part.get("parts", ()):
        yield from _leaves(child)
    if "parts" not in part:
        yield part


class _Writer:
    def __init__(self, blueprint: Blueprint) -> None:
        self._tables: list[str] = []
        self._lines: list[str] = []
        self._legend: list[str] = []
        self._sizes: dict[str, int] = {}
        self._parameters = ["const float *observation", "float *action"]
        memory, n_logits = blueprint["memory"], sum(blueprint["segments"])
        self._has_masks = bool(blueprint["mask"] or blueprint["trained_with_masks"])
        if self._has_masks:
            self._parameters.append("const unsigned char *action_mask")
            self._sizes["MASK"] = n_logits
            self._legend.append("action_mask: a flag for each category, not 0 where it is allowed")
        width = self._read(blueprint["inputs"])
        if memory:
            width += self._remember(memory, width)
        self._lines.insert(0, f"float x0[{width}];")
        self._act(blueprint, self._run(blueprint["body"], width))

    def _table(self, values: np.ndarray) -> str:
        name, numbers = f"table_{len(self._tables)}", ", ".join(map(_number, values.ravel()))
        rows = re.sub(r"((?:\S+ ){5}\S+) ", r"\1\n    ", numbers)
        self._tables.append(f"static const float {name}[{values.size}] = {{\n    {rows}\n}};")
        return name

    def _describe(self, array: str, start: int, step: Step) -> int:
        """Gives where the next leaf starts. A key is the user's text, and must stay a comment."""
        name = re.sub(r"[^\w.]", "_", ".".join(map(str, step["path"])), flags=re.ASCII)
        stop = start + math.prod(step["shape"])
        self._legend.append(f"{array}[{start}] to [{stop - 1}]: {name or f'the {array}'}")
        return stop

    def _read(self, inputs: list[Step]) -> int:
        """Fill the start of `x0`, and give how much of it."""
        width, starts = 0, [0]
        leaves = sorted((step for step in inputs if "number" in step), key=itemgetter("number"))
        for leaf in leaves:
            starts.append(self._describe("observation", starts[-1], leaf))
        start_of = {leaf["number"]: start for leaf, start in zip(leaves, starts, strict=False)}
        for step in inputs:
            if step["kind"] == "image":
                raise PPOError("A .c file cannot hold a CNN. Export to .py, .onnx or .pt2 instead.")
            if step["kind"] == "constant":
                self._lines.append(
                    f"one_hot({step['values'].argmax()}, {len(step['values'])}, x0 + {width});"
                )
                width += len(step["values"])
                continue
            ends = abs(
                np.r_[step.get("start", 0), step.get("start", 0) + step.get("categories", 0)]
            )
            if step.get("needs_float64") or ends.max() > MAX_CATEGORIES:
                raise _too_fine("observation", step)
            read = start_of[step["number"]]
            if step["kind"] == "numbers":
                size, table = math.prod(step["shape"]), self._table(step["transform"])
                self._lines.append(
                    f"standardize(observation + {read}, {size}, {table}, x0 + {width});"
                )
                width += size
            pairs = zip(step.get("start", ()), step.get("categories", ()), strict=True)
            for place, (start, count) in enumerate(pairs, read):
                self._lines.append(
                    f"one_hot(observation[{place}] - ({start}), {count}, x0 + {width});"
                )
                width += count
        self._sizes["OBSERVATION"] = starts[-1]
        return width

    def _linear(self, layer: Step, source: str, target: str) -> int:
        (outputs, inputs), tables = (
            layer["weight"].shape,
            map(self._table, (layer["weight"], layer["bias"])),
        )
        self._lines.append(f"float {target}[{outputs}];")
        self._lines.append(f"linear({', '.join(tables)}, {inputs}, {outputs}, {source}, {target});")
        return outputs

    def _remember(self, memory: Step, width: int) -> int:
        self._parameters.append("float *state")
        self._sizes["STATE"], size = memory["state_size"], memory["hidden"]["weight"].shape[1]
        self._legend.append("state: the memory, which each call updates; 0 at an episode's start")
        self._linear(memory["input"], "x0", "given")
        self._linear(memory["hidden"], "state", "held")
        self._lines.append(f"{memory['kind']}(given, held, {size}, state, x0 + {width});")
        return size

    def _run(self, layers: list[Step], width: int) -> str:
        """Gives the name of the last array."""
        name = "x0"
        for number, layer in enumerate(layers, 1):
            if layer["kind"] == "linear":
                width, name = self._linear(layer, name, f"x{number}"), f"x{number}"
            elif layer["kind"] in ("tanh", "relu"):
                x = f"{name}[i]"
                result = f"tanhf({x})" if layer["kind"] == "tanh" else f"{x} < 0 ? 0 : {x}"
                self._lines.append(f"for (int i = 0; i < {width}; i++) {x} = {result};")
            elif layer["kind"] != "flatten":
                raise PPOError("A .c file cannot hold a CNN. Export to .py, .onnx or .pt2 instead.")
        return name

    def _act(self, blueprint: Blueprint, outputs: str) -> None:
        segments, written = blueprint["segments"], 0
        starts, mask = np.cumsum([0, *segments]), "action_mask" if self._has_masks else "0"
        for leaf in _leaves(blueprint["action"]):
            for place, column in enumerate(range(*leaf["columns"]), written):
                if _is_too_fine(blueprint["mapping"][:, column], np.dtype(leaf["dtype"])):
                    raise _too_fine("action", leaf)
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

    def source(self, function: str) -> str:
        body = textwrap.indent("\n".join(self._lines), "    ")
        functions = ""
        for name, code in reversed(_FUNCTIONS.items()):
            if f"{name}(" in body + functions:
                functions = f"{code}\n{functions}"
        legend = "".join(
            f" * {line}\n" for line in sorted(self._legend, key=lambda line: line[0] != "o")
        )
        sizes = "".join(f"#define POLICY_{name}_SIZE {n}\n" for name, n in self._sizes.items())
        return (
            "/* A policy that was trained with ppo-lightning. It gives the most likely action.\n"
            f" * A category is given by its value.\n *\n{legend} */\n#include <math.h>\n\n{sizes}\n"
            + "\n".join(self._tables)
            + f"\n{functions}\nvoid {function}({', '.join(self._parameters)}) {{\n{body}\n}}\n"
        )
