"""Networks over sets and graphs. They know an element's position only if it is a feature."""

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
# An `ElementEncoder` holds at least this many float32 layers at once.
_LIVE_LAYERS = 3


class SetElements(NamedTuple):
    """Those of a batch of sets, one set after another.

    `owners` has each one's row in the batch. Its `links` are its place in its set, or for an edge,
    the rows of its two nodes among all the batch's nodes.
    """

    features: Tensor
    owners: Tensor
    links: tuple[Tensor, ...]


def unpack(inputs: Observations, layout: ObservationLayout) -> Observations:
    """With `SetElements` in place of each set that is `PackedSets`."""
    found: list[Any] = []
    for number, (one, own) in enumerate(zip(inputs.sets, layout.sets, strict=True)):
        owners, firsts = torch.repeat_interleave(one.counts), one.counts.cumsum(0) - one.counts
        if len(owners) > FEW_ELEMENTS and owners.is_cpu and not own.are_edges:
            needed = len(owners) * own.options.hidden_size * 4 * _LIVE_LAYERS
            # A backward pass needs the layers of both networks kept.
            needed *= 1 + torch.is_grad_enabled()
            cause = f"A batch of {len(owners):,} elements of {own.name}"
            require_memory(needed, cause, advice=SMALLER_SETS)
        rows = one.table[torch.arange(len(owners)).to(owners) + (one.starts - firsts)[owners]]
        links = rows[:, : own.n_links].long()
        if own.are_edges:
            nodes = inputs.sets[number - 1].counts
            links = links + (nodes.cumsum(0) - nodes)[owners, None]
        found.append(SetElements(rows[:, own.n_links :], owners, links.unbind(1)))
    return inputs._replace(sets=tuple(found))


# The kernels and the exports have an operation for each of the next three.


class TakeElements(nn.Module):
    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)


class PoolElements(nn.Module):
    """A row for each of `like`, over the rows of x whose `index` it is. Over none, it is 0.

    Its `kind` is their mean, their max, or their size as log(1 + count).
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
    """From a score for each element to `size` logits for each row of `like`, 0 where absent."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, scores: Tensor, owners: Tensor, places: Tensor, like: Tensor) -> Tensor:
        return scores.new_zeros(like.shape[0], self.size).index_put((owners, places), scores[:, 0])


class MessagePassing(nn.Module):
    """Each node hears the mean of its neighbours and their number, along and against the edges."""

    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.take, self.mean, self.size = TakeElements(), PoolElements("mean"), PoolElements("size")
        self.edges = nn.Linear(edge_width, width) if edge_width else None
        self.update = nn.Linear(3 * width + 2, width)

    def forward(self, nodes: Tensor, edges: Tensor | None, links: Any) -> Tensor:
        heard, along = [nodes], None if self.edges is None else self.edges(edges)
        for source, target in (links[0], links[1]), (links[1], links[0]):
            messages = self.take(nodes, source)
            messages = messages if along is None else torch.relu(messages + along)
            heard += self.mean(messages, target, nodes), self.size(messages, target, nodes)
        return torch.relu(self.update(torch.cat(heard, 1)))


class Attention(nn.Module):
    """Each element attends to those of its own set, at a cost of the largest set's size squared."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._heads = width // _HEAD_SIZE if width % _HEAD_SIZE == 0 else 1
        self.project, self.update = nn.Linear(width, 3 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor, owners: Tensor, like: Tensor) -> Tensor:
        projected = self.project(x).unflatten(1, (3, self._heads, -1))
        if torch.compiler.is_exporting():
            # How large the largest set is would depend on the values.
            grid, allowed = projected.unsqueeze(0), (owners[:, None] == owners)[None, None]
        else:
            grid, present = padded(projected, owners, like.shape[0])
            allowed = (present | ~present.any(1, keepdim=True))[:, None, None]
        queries, keys, values = grid.permute(2, 0, 3, 1, 4).unbind()
        seen = functional.scaled_dot_product_attention(queries, keys, values, allowed)
        seen = seen.transpose(1, 2).flatten(2)
        seen = seen[0] if torch.compiler.is_exporting() else seen[present]
        return x + torch.relu(self.update(torch.cat([x, seen], 1)))


def padded(x: Tensor, owners: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """[rows, the largest set's size, ...] with zeros after each set, and flags for the rest."""
    counts = torch.bincount(owners, minlength=rows)
    present = torch.arange(max(int(counts.max()), 1), device=x.device) < counts.unsqueeze(1)
    return x.new_zeros(*present.shape, *x.shape[1:]).index_put((present,), x), present


class ElementEncoder(nn.Module):
    """The same layers for each element of the set with that `number`, given its row's `context`."""

    def __init__(
        self, layout: ObservationLayout, number: int, context: int, options: SetOptions
    ) -> None:
        super().__init__()
        own, width, self.number = layout.sets[number], options.hidden_size, number
        self.read, self.take = FlatEncoder(own, list(own.columns)), TakeElements()
        self.first, self.second = nn.Linear(self.read.width, width), nn.Linear(width, width)
        self.context = nn.Linear(context, width)
        edges = [one for one in layout.sets if one.are_edges and one.leaf is own.leaf]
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
    """The context, and then the mean and the max over each set's encoded elements.

    The context is the `plain` encoder's features, and each set's size and mean element.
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
    """A logit for each element, whose context is a query that the actor's body has made."""

    def __init__(self, layout: ObservationLayout, number: int, options: SetOptions) -> None:
        super().__init__()
        self.encoder = ElementEncoder(layout, number, options.hidden_size, options)
        self.score = initialize(nn.Linear(options.hidden_size, 1), 0.01)

    def forward(self, inputs: Observations, query: Tensor) -> Tensor:
        return self.score(self.encoder(inputs, query))


class PointerHead(nn.Module):
    """Where an action picks an element, the actor's body gives a query in place of its logits."""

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
