"""Layers for observations that are sets or graphs, and for actions that pick one of their elements.

The layers know an element's position only if that is one of its features.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.observations import ObservationLayout, Observations
from ppo_lightning.envs.spaces.sets import FEW_ELEMENTS, SMALLER_SETS
from ppo_lightning.policy.encoders import FlatEncoder
from ppo_lightning.policy.initialization import initialize
from ppo_lightning.settings.memory_limit import require_memory
from ppo_lightning.settings.options import SetOptions

_HEAD_SIZE = 16
# An `ElementEncoder` holds the float32 activations of at least this many layers at once.
_LIVE_LAYERS = 3


class SetElements(NamedTuple):
    """The elements of a batch of sets, concatenated one set after another without padding.

    `owners` holds the batch row that each element belongs to. `links` holds each element's index in
    its set or, for an edge, the indices of its two nodes among all the nodes of the batch.
    """

    features: Tensor
    owners: Tensor
    links: tuple[Tensor, ...]


def unpack(inputs: Observations, layout: ObservationLayout) -> Observations:
    """Return `inputs` with each `PackedSets` converted to `SetElements`.

    Raises `PPOError` if encoding that many elements on the CPU cannot fit in RAM.
    """
    unpacked: list[Any] = []
    for number, (packed, set_layout) in enumerate(zip(inputs.sets, layout.sets, strict=True)):
        owners, firsts = (
            torch.repeat_interleave(packed.counts),
            packed.counts.cumsum(0) - packed.counts,
        )
        if len(owners) > FEW_ELEMENTS and owners.is_cpu and not set_layout.are_edges:
            needed = len(owners) * set_layout.options.hidden_size * 4 * _LIVE_LAYERS
            # A backward pass keeps the activations of both networks.
            needed *= 1 + torch.is_grad_enabled()
            cause = f"A batch of {len(owners):,} elements of {set_layout.name}"
            require_memory(needed, cause, advice=SMALLER_SETS)
        rows = packed.table[torch.arange(len(owners)).to(owners) + (packed.starts - firsts)[owners]]
        links = rows[:, : set_layout.n_links].long()
        if set_layout.are_edges:
            nodes = inputs.sets[number - 1].counts
            links = links + (nodes.cumsum(0) - nodes)[owners, None]
        unpacked.append(SetElements(rows[:, set_layout.n_links :], owners, links.unbind(1)))
    return inputs._replace(sets=tuple(unpacked))


# The fused engine and the exporters have an operation for each of the next five modules.


class TakeElements(nn.Module):
    """Selects the rows of `x` at `index`. It is a module so that tracing sees one operation."""

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)


class PoolElements(nn.Module):
    """Pools the rows of `x` by group, such as the elements of each set in a batch.

    `index` holds each row's group, and the result has as many rows as `like`. `kind` is "mean",
    "max", or "size", which gives log(1 + count). An empty group gives 0.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, x: Tensor, index: Tensor, like: Tensor) -> Tensor:
        zeros, index = x.new_zeros(like.shape[0], x.shape[1]), index.unsqueeze(1)
        if self.kind == "max":
            # It follows a ReLU, so nothing is below 0.
            return zeros.scatter_reduce(0, index.expand_as(x), x, "amax")
        ones = torch.ones_like(index, dtype=x.dtype)
        counts = x.new_zeros(like.shape[0], 1).scatter_add(0, index, ones)
        if self.kind == "size":
            return counts.log1p()
        return zeros.scatter_add(0, index.expand_as(x), x) / counts.clamp(min=1)


class ScatterScores(nn.Module):
    """Arranges one score per element into `size` logits per batch row, with 0 for absent elements.

    `owners` and `places` hold each score's row and column. The result has as many rows as `like`.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, scores: Tensor, owners: Tensor, places: Tensor, like: Tensor) -> Tensor:
        return scores.new_zeros(like.shape[0], self.size).index_put((owners, places), scores[:, 0])


class MessagePassing(nn.Module):
    """A graph neural network layer, which updates each node from its neighbours.

    A node receives the mean of its neighbours' messages and their number, both along and against
    the direction of the edges.
    """

    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.take, self.mean, self.size = TakeElements(), PoolElements("mean"), PoolElements("size")
        self.edges = nn.Linear(edge_width, width) if edge_width else None
        self.update = nn.Linear(3 * width + 2, width)

    def forward(self, nodes: Tensor, edges: Tensor | None, links: Any) -> Tensor:
        received, edge_features = [nodes], None if self.edges is None else self.edges(edges)
        for source, target in (links[0], links[1]), (links[1], links[0]):
            messages = self.take(nodes, source)
            messages = messages if edge_features is None else torch.relu(messages + edge_features)
            received += self.mean(messages, target, nodes), self.size(messages, target, nodes)
        return torch.relu(self.update(torch.cat(received, 1)))


class AttendWithinSets(nn.Module):
    """Computes scaled dot-product attention, in which each element attends only within its own set.

    A row of `projected` holds an element's queries, keys and values, each of `heads` equal parts.
    `owners` holds each element's batch row, and `like` has as many rows as the batch.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, projected: Tensor, owners: Tensor, like: Tensor) -> Tensor:
        projected = projected.unflatten(1, (3, self.heads, -1))
        if torch.compiler.is_exporting():
            # Padding would make shapes depend on the data, so one mask separates the sets.
            grid, allowed = projected.unsqueeze(0), (owners[:, None] == owners)[None, None]
        else:
            grid, present = padded(projected, owners, like.shape[0])
            allowed = (present | ~present.any(1, keepdim=True))[:, None, None]
        queries, keys, values = grid.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(queries, keys, values, allowed)
        attended = attended.transpose(1, 2).flatten(2)
        return attended[0] if torch.compiler.is_exporting() else attended[present]


class Attention(nn.Module):
    """A residual self-attention layer over the elements of each set.

    Its cost grows with the square of a set's size.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = AttendWithinSets(width // _HEAD_SIZE if width % _HEAD_SIZE == 0 else 1)
        self.project, self.update = nn.Linear(width, 3 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor, owners: Tensor, like: Tensor) -> Tensor:
        attended = self.attend(self.project(x), owners, like)
        return x + torch.relu(self.update(torch.cat([x, attended], 1)))


def padded(x: Tensor, owners: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Pad a batch's concatenated elements with zeros, to [rows, the largest set's size, ...].

    Also returns a boolean mask that is True where an element is present.
    """
    counts = torch.bincount(owners, minlength=rows)
    present = torch.arange(max(int(counts.max()), 1), device=x.device) < counts.unsqueeze(1)
    return x.new_zeros(*present.shape, *x.shape[1:]).index_put((present,), x), present


class ElementEncoder(nn.Module):
    """Encodes each element of one set or graph, with the same weights for every element.

    `number` is the set's index in the layout. Each element also sees the `context` vector of its
    batch row, and other elements through any message-passing and attention layers.
    """

    def __init__(
        self, layout: ObservationLayout, number: int, context: int, options: SetOptions
    ) -> None:
        super().__init__()
        set_layout, width, self.number = layout.sets[number], options.hidden_size, number
        self.read, self.take = FlatEncoder(set_layout, list(set_layout.columns)), TakeElements()
        self.first, self.second = nn.Linear(self.read.width, width), nn.Linear(width, width)
        self.context = nn.Linear(context, width)
        edges = [one for one in layout.sets if one.are_edges and one.leaf is set_layout.leaf]
        self.read_edges = FlatEncoder(edges[0], list(edges[0].columns)) if edges else None
        self.messages = nn.ModuleList(
            MessagePassing(width, self.read_edges.width)
            for _ in range(options.message_layers)
            if self.read_edges
        )
        self.attention = nn.ModuleList(Attention(width) for _ in range(options.attention_layers))
        initialize(self)
        # Orthogonal columns would leave each of many units a small share of a few inputs.
        nn.init.normal_(self.first.weight, std=self.read.width**-0.5)
        initialize(self.context, 0.5)

    def forward(self, inputs: Observations, context: Tensor) -> Tensor:
        features, owners, _ = inputs.sets[self.number]
        x = self.first(self.read(Observations(features)))
        x = torch.relu(x + self.take(self.context(context), owners))
        if self.read_edges is not None:
            features, _, links = inputs.sets[self.number + 1]
            edges = self.read_edges(Observations(features)) if self.read_edges.width else None
            for layer in self.messages:
                x = layer(x, edges, links)
        for layer in self.attention:
            x = layer(x, owners, context)
        return torch.relu(self.second(x))


class SetEncoder(nn.Module):
    """Encodes an observation that has sets into a feature vector of fixed size.

    The vector holds a context, and then the mean and the max over each set's encoded elements. The
    context is the features of `plain`, which encodes the rest of the observation, and each set's
    size and mean element.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        numbers: Sequence[int],
        plain: nn.Module | None,
        plain_width: int,
        options: SetOptions,
    ) -> None:
        super().__init__()
        self.plain, self.mean, self.max, self.size = (
            plain,
            PoolElements("mean"),
            PoolElements("max"),
            PoolElements("size"),
        )
        sets = [layout.sets[number] for number in numbers]
        context = plain_width + sum(1 + FlatEncoder(one, list(one.columns)).width for one in sets)
        self.encoders: Any = nn.ModuleList(
            ElementEncoder(layout, k, context, options) for k in numbers
        )

    def forward(self, inputs: Observations) -> Tensor:
        parts, like = [] if self.plain is None else [self.plain(inputs)], inputs.features
        for encoder in self.encoders:
            features, owners, _ = inputs.sets[encoder.number]
            x = encoder.read(Observations(features))
            parts += self.size(x, owners, like), self.mean(x, owners, like)
        parts = [context := torch.cat(parts, 1)]
        for encoder in self.encoders:
            x, owners = encoder(inputs, context), inputs.sets[encoder.number][1]
            parts += self.mean(x, owners, like), self.max(x, owners, like)
        return torch.cat(parts, 1)


class ElementScorer(nn.Module):
    """Computes a logit for each element of a set, given a query vector from the actor's body."""

    def __init__(self, layout: ObservationLayout, number: int, options: SetOptions) -> None:
        super().__init__()
        self.encoder = ElementEncoder(layout, number, options.hidden_size, options)
        self.score = initialize(nn.Linear(options.hidden_size, 1), 0.01)

    def forward(self, inputs: Observations, query: Tensor) -> Tensor:
        return self.score(self.encoder(inputs, query))


class PointerHead(nn.Module):
    """Produces the logits of actions that pick an element of a set, as a pointer network does.

    For such an action the actor's body outputs a query vector, which this replaces with a logit for
    each element. The body's other outputs pass unchanged.
    """

    def __init__(self, layout: SpaceLayout, outputs: int, query: int) -> None:
        super().__init__()
        self.places: Any = nn.ModuleList(
            ScatterScores(p.logits.stop - p.logits.start) for p in layout.pointers
        )
        # Where each query begins and ends, among the body's `width` outputs.
        self.queries, self.width = list[tuple[int, int]](), outputs
        for pointer in layout.pointers:
            start = pointer.logits.start + self.width - outputs
            self.queries.append((start, start + query))
            self.width += query - int(pointer.leaf.space.n)

    def forward(self, outputs: Tensor, inputs: Observations, scorers: Any) -> Tensor:
        parts, done = [], 0
        for (start, stop), scorer, place in zip(self.queries, scorers, self.places, strict=True):
            _, owners, links = inputs.sets[scorer.encoder.number]
            parts += [outputs[:, done:start]] if done < start else []
            parts.append(place(scorer(inputs, outputs[:, start:stop]), owners, links[0], outputs))
            done = stop
        parts += [outputs[:, done:]] if done < self.width else []
        return torch.cat(parts, 1)
