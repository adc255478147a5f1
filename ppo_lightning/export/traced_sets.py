"""Handles set and graph observations in an ONNX or a .pt2 file, with traceable operations.

All the sets in one batch must have the same number of elements.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Graph
from torch import Tensor

from ppo_lightning.envs.spaces.arrays import as_tensor
from ppo_lightning.envs.spaces.leaves import assemble
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.envs.spaces.sets import SetLayout
from ppo_lightning.policy.distributions import FORBIDDEN
from ppo_lightning.policy.policy import Policy
from ppo_lightning.policy.sets import SetElements

EXAMPLE_SIZE = 5


def example_of(layouts: list[SetLayout]) -> tuple[Any, list[str]]:
    """Return a dummy batch of one variable-length observation to trace, and its tensors' names.

    The observation is a set of elements or a graph. A graph is a dict of its fields, and has two
    `layouts`: that of its nodes, and that of its edges.
    """

    def stacked(layout: SetLayout) -> Any:
        count = EXAMPLE_SIZE + layout.are_edges
        ones = (
            as_tensor(np.zeros((2, count, *leaf.shape), leaf.space.dtype), None)
            for leaf in layout.parts
        )
        return assemble(layout.element, (map(torch.ones_like, ones) if layout.is_table else ones))

    names = [leaf.name for layout in layouts for leaf in layout.parts]
    if not isinstance(layouts[0].leaf.space, Graph):
        return stacked(layouts[0]), names
    nodes, edges = layouts
    graph = {"nodes": stacked(nodes)} | ({"edges": stacked(edges)} if edges.parts else {})
    links = torch.zeros(2, EXAMPLE_SIZE + 1, 2, dtype=torch.long)
    return graph | {"edge_links": links}, [*names, f"{nodes.leaf.name}.edge_links"]


def tensors_of(layout: SetLayout, observation: Any) -> list[Tensor]:
    """Return the tensors that hold the element features of one variable-length observation."""
    value = layout.leaf.pick(observation)
    if isinstance(layout.leaf.space, Graph) and layout.parts:
        value = value["edges" if layout.are_edges else "nodes"]
    return [leaf.pick(value) for leaf in layout.parts]


def size_of(layout: SetLayout, observation: Any) -> tuple[int, int]:
    """Return the batch size and the number of elements of one variable-length observation."""
    rows, count, *_ = tensors_of(layout, observation)[0].shape
    return rows, count


def elements_of(policy: Policy, number: int, observation: Any, is_flagged: bool) -> SetElements:
    """Return one variable-length observation as the network takes it, in a traceable way.

    Each element becomes a normalised row. `number` is the index among the observation's sets, such
    as sequences and graph nodes. If the file `is_flagged`, an invalid category must raise no error,
    or the flag for an unfamiliar observation would never come out.
    """
    layouts = policy.layout.observations.sets
    layout, links = layouts[number], None
    if layout.are_edges:
        links = layout.leaf.pick(observation)["edge_links"]
    rows, count = size_of(layout, observation) if links is None else links.shape[:2]
    columns = [
        value.reshape(rows * count, leaf.size).float() - torch.from_numpy(leaf.start).float()
        for leaf, value in zip(layout.parts, tensors_of(layout, observation), strict=True)
    ]
    if layout.is_ordered:
        places = torch.arange(count).repeat(rows).float()
        columns.append(torch.stack([places + 1, count - places], 1).reciprocal())
    raw = torch.cat(columns, 1) if columns else torch.zeros(rows * count, 0)
    owners = torch.arange(rows).unsqueeze(1).expand(rows, count).flatten()
    if links is None:
        links = torch.arange(count).repeat(rows).unsqueeze(1)
    else:
        links = (
            links.flatten(0, 1) + owners.unsqueeze(1) * size_of(layouts[number - 1], observation)[1]
        )
    if layout.is_table:
        there = (raw != 0).any(1).nonzero()[:, 0]
        raw, owners, links = (one.index_select(0, there) for one in (raw, owners, links))
    raw = layout.with_valid_categories(raw) if is_flagged else raw
    features = policy.all_statistics[1 + number](raw) if columns else raw
    return SetElements(features, owners, links.unbind(1))


def pointed_logits(
    policy: Policy, outputs: Tensor, inputs: Observations, observation: Any
) -> tuple[list[Tensor], Tensor]:
    """Return the logits and continuous means of a policy whose action picks an observed element.

    The element is one of a variable-length observation, such as a graph's node. `outputs` are those
    of the actor's body. The logits are a list, with a tensor for each categorical action, in which
    absent elements are masked out.
    """
    assert policy.pointing is not None
    layout, logits, start = policy.layout, [], 0
    chosen = {layout.actions.columns[one.leaf].start: k for k, one in enumerate(layout.pointers)}
    for segment, size in enumerate(layout.actions.segments):
        if (k := chosen.get(segment)) is None:
            logits.append(outputs[:, start : (start := start + size)])
            continue
        number, (_, stop) = layout.pointers[k].number, policy.pointing.queries[k]
        _, owners, (places,) = inputs.sets[number]
        scores = policy.actor.scorers[k](inputs, outputs[:, start : (start := stop)])[:, 0]
        rows, count = size_of(layout.observations.sets[number], observation)
        absent = torch.full((rows * count,), FORBIDDEN)
        logits.append(absent.scatter(0, owners * count + places, scores).view(rows, count))
    return logits, outputs[:, start:]
