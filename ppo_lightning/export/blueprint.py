"""Describes a policy as plain values and arrays, from which the .py and .c files are written."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Graph, Tuple

from ppo_lightning.envs.spaces.columns import is_categorical
from ppo_lightning.envs.spaces.layout import AGENT
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.errors import PPOError
from ppo_lightning.fused.graph.operation import GraphValue, UntraceableError, in_order
from ppo_lightning.fused.graph.operations.concatenation import Concatenation
from ppo_lightning.fused.graph.operations.gather import Gather
from ppo_lightning.fused.graph.operations.place import Place
from ppo_lightning.fused.graph.purity import TraceGuard
from ppo_lightning.fused.graph.tracing import trace
from ppo_lightning.policy.agents import AgentPolicy
from ppo_lightning.policy.familiarity import FamiliarRange, familiar_ranges
from ppo_lightning.policy.policy import Policy

# `numpy_runtime.py` shows what the entries mean.
Step = dict[str, Any]
Blueprint = dict[str, Any]


def blueprint_of(agent_policy: AgentPolicy) -> Blueprint:
    """Trace the actor into a blueprint, the description that .py and .c exports are written from.

    It lists the inputs, the network's operations and how actions are decoded. Operations refer to
    values by number. Value 0 is the `inputs` concatenated, then comes one for each of the `sets`
    (variable-length observations), and then one for each of the `operations`. Where an action picks
    an element of a set, the `outputs` are several values, since their sizes vary.
    """
    policy, layout = agent_policy.policy, agent_policy.policy.layout
    try:
        if policy.head.has_custom_distribution:
            raise UntraceableError("network.distribution is set")
        graph = trace(policy, TraceGuard(policy), with_critic=False)
    except UntraceableError as error:
        raise PPOError(
            f"A .py or a .c file cannot hold this policy, because {error}. Export to .onnx or .pt2 "
            "instead."
        ) from error
    outputs = _parts_of(graph.outputs) if layout.pointers else [graph.outputs]
    found = in_order(
        [*outputs, *graph.states], lambda one: () if isinstance(one, Gather) else one.inputs
    )
    sets = [one for one in found if isinstance(one, Gather)]
    operations = [one for one in found if one is not graph.input and one not in sets]
    number = {one: place for place, one in enumerate([graph.input, *sets, *operations])}
    actions, mask = layout.actions, layout.observations.mask_leaf
    chosen = (actions.columns[pointer.leaf].start for pointer in layout.pointers)
    return {
        "inputs": list(_inputs(agent_policy)),
        "sets": [_set(policy, one.number) for one in sets],
        "operations": [
            {
                "kind": type(operation),
                "inputs": [number[x.source] for x in operation.inputs],
                "size": operation.size,
                "arguments": operation.arguments(),
            }
            for operation in operations
        ],
        "outputs": [number[part.source] for part in outputs],
        # For each output that scores a set's elements, the categorical action that picks one.
        "pointers": [next(chosen) if isinstance(part.source, Place) else None for part in outputs],
        "state": number[graph.states[0].source] if graph.states else None,
        "segments": actions.segments,
        "mask": mask and _place(policy, mask),
        "trained_with_masks": bool(policy.trained_with_masks),
        "mapping": layout.mapping_for_any_set_size,
        "action": _nesting(actions.space, iter(actions.leaves), actions.columns),
        "familiar": [_familiar(policy, one) for one in familiar_ranges(policy)],
    }


def _familiar(policy: Policy, familiar: FamiliarRange) -> Step:
    """Describe where an exported file finds one part of an observation, and its familiar values."""
    leaf, names, limits, number = familiar
    if number is None:
        return {**_place(policy, leaf), "names": names, "limits": limits}
    columns = policy.layout.observations.sets[number].columns[leaf]
    return {
        "set": _set(policy, number),
        "columns": [columns.start, columns.stop],
        "names": names,
        # The file counts an element's categories from 0.
        "limits": limits - leaf.start,
    }


def _parts_of(value: GraphValue) -> list[GraphValue]:
    """Split a value of the traced network into the values that it concatenates, recursively.

    A value that is no concatenation is returned alone.
    """
    if not isinstance(value.source, Concatenation):
        return [value]
    return [part for one in value.source.inputs for part in _parts_of(one)]


def _set(policy: Policy, number: int) -> Step:
    """Describe how an exported file reads and normalises one variable-length observation.

    `number` is its index among the observation's sets: sequences, tables, graph nodes and edges.
    """
    layout, transform = (
        policy.layout.observations.sets[number],
        policy.set_statistics[number].transform,
    )
    leaves = [
        {"path": list(leaf.path), "shape": list(leaf.shape), "size": leaf.size, "start": leaf.start}
        for leaf in layout.parts
    ]
    is_graph, is_stacked = (
        isinstance(layout.leaf.space, Graph),
        getattr(layout.leaf.space, "stack", True),
    )
    kind = (
        "edges"
        if layout.are_edges
        else "nodes"
        if is_graph
        else "table"
        if layout.is_table
        else "sequence"
    )
    path, bounds = _place(policy, layout.leaf)["path"], np.array([layout.low, layout.high])
    return {
        "kind": kind,
        "path": path,
        "leaves": leaves,
        "stacked": is_stacked,
        "counted": {"path": list(layout.counted.path) * is_stacked},
        "ordered": layout.is_ordered,
        "transform": transform,
        "bounds": bounds,
    }


def _place(policy: Policy, leaf: SpaceLeaf) -> Step:
    """Describe where an exported file finds one sub-space of a possibly nested observation.

    The result holds its index, its path of Dict or Tuple keys, its shape and its size.
    """
    number, path = (
        policy.layout.observations.leaves.index(leaf),
        leaf.path[len(policy.layout.root) :],
    )
    return {"number": number, "path": list(path), "shape": list(leaf.shape), "size": leaf.size}


def _inputs(agent_policy: AgentPolicy) -> Iterator[Step]:
    """Describe each part of the actor's flat input vector, in order, for a .py or .c export.

    A part is a piece of the observation, the recurrent state or a constant.
    """
    policy, layout = agent_policy.policy, agent_policy.policy.layout.observations
    statistics = policy.observation_statistics

    def step_for(leaf: SpaceLeaf) -> Step:
        if leaf in layout.critic_only:
            return {"kind": "constant", "size": leaf.size, "value": 0}
        if agent_policy.place is not None and leaf.path == (AGENT,):
            return {"kind": "constant", "size": 1, "value": agent_policy.place}
        if leaf in layout.images:
            return {"kind": "image", **_place(policy, leaf)}
        if is_categorical(leaf):
            categories = {"start": leaf.start, "categories": leaf.categories}
            return {"kind": "indices", **_place(policy, leaf), **categories}
        return {
            "kind": "numbers",
            **_place(policy, leaf),
            "transform": statistics.transform[:, layout.columns[leaf]],
            "needs_float64": bool(statistics.needs_float64[layout.columns[leaf]].any()),
        }

    yield from map(step_for, layout.columns)
    if size := policy.actor.state_size:
        yield from ({"kind": "state", "size": size}, {"kind": "constant", "size": 1, "value": 1})
    yield from map(step_for, layout.images)
    if layout.sets:
        yield {"kind": "constant", "size": 2 * len(layout.sets), "value": 0}


def _nesting(space: Space, leaves: Iterator[SpaceLeaf], columns: dict[SpaceLeaf, slice]) -> Step:
    """Describe how an exported file rebuilds an action of `space` from a flat row of numbers."""
    if isinstance(space, Dict | Tuple):
        children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        parts = [[key, _nesting(child, leaves, columns)] for key, child in children]
        return {"kind": type(space).__name__.lower(), "parts": parts}
    leaf = next(leaves)
    return {
        "kind": "integer" if isinstance(space, Discrete) else "array",
        "path": list(leaf.path),
        "columns": [columns[leaf].start, columns[leaf].stop],
        "shape": list(leaf.shape),
        "dtype": str(space.dtype),
    }
