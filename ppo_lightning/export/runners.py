"""Runs the content of each kind of exported file, the way that its user would."""

import inspect
import io
import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_lightning.export import numpy_runtime
from ppo_lightning.export.examples import Example
from ppo_lightning.export.traced import quietly
from ppo_lightning.torch_private import tree_leaves, tree_map

# A test program, which reads each call's inputs as text and prints its outputs as one line.
_C_MAIN = """
#include <stdio.h>
#define READ(array, n) for (int i = 0; i < n; i++) { \\
    if (scanf("%f", &number) != 1) return 0; \\
    array[i] = number; }
#define PRINT(array, n) for (int i = 0; i < n; i++) printf("%.9g ", array[i]);
int main(void) {
    static float number, observation[POLICY_OBSERVATION_SIZE], action[POLICY_ACTION_SIZE];
    DECLARATIONS
    for (;;) {
        READ(observation, POLICY_OBSERVATION_SIZE) READS
        FUNCTION(observation, action ARGUMENTS);
        PRINT(action, POLICY_ACTION_SIZE) PRINTS
        puts("");
    }
}
"""


class ExportOutputs(NamedTuple):
    """An exported file's outputs for each test input: the action, any state and any probabilities.

    If the file could not be run here, as without onnxruntime or a C compiler, `unchecked` says why,
    and what was run in its place.
    """

    outputs: list[list[np.ndarray]]
    unchecked: str | None = None


Runner = Callable[[Sequence[Example]], ExportOutputs]


def of_pt2(content: bytes) -> Runner:
    """Return a function that loads the bytes of a .pt2 file and runs them on examples."""

    def run(examples: Sequence[Example]) -> ExportOutputs:
        with quietly():
            return ExportOutputs(_run_program(torch.export.load(io.BytesIO(content)), examples))

    return run


def of_onnx(content: bytes, names: list[str], program: torch.export.ExportedProgram) -> Runner:
    """Return a function that runs the bytes of an ONNX file on examples, with onnxruntime.

    `names` are the file's inputs. Without onnxruntime, the `program` that it came from is run.
    """

    def run(examples: Sequence[Example]) -> ExportOutputs:
        try:
            import onnxruntime
        except ImportError:
            with quietly():
                return ExportOutputs(
                    _run_program(program, examples),
                    "onnxruntime is not installed. Only the torch.export program that it was "
                    "converted from was checked against predict",
                )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

        def call(*inputs: Any) -> Any:
            return session.run(None, dict(zip(names, _arrays(inputs), strict=True)))

        return ExportOutputs(_in_batches(call, examples))

    return run


def without_flag(runner: Runner) -> Runner:
    """Return `runner` without its file's last output, the flag for an unfamiliar observation."""

    def run(examples: Sequence[Example]) -> ExportOutputs:
        outputs, unchecked = runner(examples)
        return ExportOutputs([arrays[:-1] for arrays in outputs], unchecked)

    return run


def _run_program(program: torch.export.ExportedProgram, examples: Sequence[Example]) -> Any:
    """Run a `torch.export` program on the examples, and return each one's output arrays."""
    module = program.module()
    to_tensors = partial(tree_map, lambda one: None if one is None else torch.from_numpy(one))
    with torch.no_grad():
        return _in_batches(lambda *inputs: module(*to_tensors(inputs)), examples)


def _in_batches(call: Callable[..., Any], examples: Sequence[Example]) -> list[list[np.ndarray]]:
    """Run a traced file on the first example alone, and then on the others as one batch."""

    def inputs_of(one: Example) -> tuple[Any, ...]:
        masks = [one.mask[one.categories]] if one.mask is not None and one.passes_mask else []
        return one.stacked, *masks, *([] if one.state is None else [one.state])

    def stack(*parts: Any) -> Any:
        return None if parts[0] is None else np.stack(parts)

    batches = [tree_map(stack, *map(inputs_of, some)) for some in (examples[:1], examples[1:])]
    return [list(row) for batch in batches for row in zip(*_arrays(call(*batch)), strict=True)]


def _arrays(nested: Any) -> list[np.ndarray]:
    """Return the leaves of a nested structure as arrays, without those that are None."""
    return [np.asarray(leaf) for leaf in tree_leaves(nested) if leaf is not None]


def of_numpy(source: str) -> Runner:
    """Return a function that runs the source of an exported .py file on examples."""
    return lambda examples: ExportOutputs(_run_numpy(source, {}, examples))


def _run_numpy(source: str, entries: dict[str, Any], examples: Sequence[Example]) -> Any:
    """Run the source of an exported .py file, and return its outputs for each test input.

    `entries` are first added to the file's `POLICY`, the dict that describes the network.
    """
    exec(source, file := dict[str, Any]())
    file["POLICY"] |= entries
    outputs = []
    for one in examples:
        inputs = one.observation, one.state, one.mask if one.passes_mask else None
        outputs.append(_arrays(file["predict"](*inputs)))
        if file["POLICY"]["segments"]:
            outputs[-1].append(file["action_probabilities"](*inputs)[one.categories])
    return outputs


def of_c(source: str, function: str, blueprint: dict[str, Any]) -> Runner:
    """Return a function that compiles an exported .c file's source and runs it on test inputs.

    If it cannot be built or run here, `blueprint`, the list of network operations that the C was
    written from, is run in NumPy instead.
    """

    def run(examples: Sequence[Example]) -> ExportOutputs:
        try:
            return ExportOutputs(_run_c(source, function, examples))
        except (OSError, subprocess.CalledProcessError) as error:
            said = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        steps = [step | {"kind": step["kind"].numpy} for step in blueprint["operations"]]
        runtime = inspect.getsource(numpy_runtime)
        return ExportOutputs(
            _run_numpy(runtime, blueprint | {"operations": steps}, examples),
            f"it cannot be built and run here ({said}). Only the graph that it was written from "
            "was checked against predict, in NumPy",
        )

    return run


def _run_c(source: str, function: str, examples: Sequence[Example]) -> list[list[np.ndarray]]:
    """Compile the C function into a test program, and return its outputs for each example.

    The program runs in a process of its own, so that it cannot crash this one.
    """
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if compiler is None:
        raise FileNotFoundError("there is no cc, gcc or clang on the PATH")
    has = [one for one in ("MASK", "STATE", "PROBABILITIES") if f"#define POLICY_{one}_" in source]
    parts = {
        "DECLARATIONS": [
            f"static {'unsigned char' if one == 'MASK' else 'float'} {one}[POLICY_{one}_SIZE];"
            for one in has
        ],
        "READS": [f"READ({one}, POLICY_{one}_SIZE)" for one in has if one != "PROBABILITIES"],
        "PRINTS": [f"PRINT({one}, POLICY_{one}_SIZE)" for one in has if one != "MASK"],
        "ARGUMENTS": [f", {one}" for one in has],
        "FUNCTION": [function],
    }
    main = _C_MAIN
    for name, lines in parts.items():
        main = main.replace(name, " ".join(lines))
    arrays = _arrays([(one.numbers, one.mask, one.state) for one in examples])
    numbers = itertools.chain.from_iterable(one.astype(float).ravel().tolist() for one in arrays)
    call = partial(subprocess.run, check=True, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "check.c").write_text(source + main)
        call([compiler, "-std=c99", "-w", "check.c", "-o", "check", "-lm"], cwd=folder)
        printed = call([Path(folder, "check")], input=" ".join(map(repr, numbers))).stdout
    return [[np.array(line.split(), np.float32)] for line in printed.splitlines()]
