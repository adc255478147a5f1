"""The operation that unpacks a batch's set observations into their elements."""

import numpy as np

from ppo_lightning.fused.graph.operation import GraphValue, Operation
from ppo_lightning.fused.kernels.jit import AddressedKernel
from ppo_lightning.fused.kernels.pointers import floats_at
from ppo_lightning.fused.kernels.products import BLOCK_COLUMNS
from ppo_lightning.fused.kernels.program import DOMAIN, X2, X_DOMAIN, X, Y, domain, values

# Elements are padded to whole blocks of a matrix product, so that all columns round the same way.
MULTIPLE = BLOCK_COLUMNS


class Gather(Operation):
    """Unpacks a variable-size set observation, such as nearby objects, into a column per element.

    The operations that follow run over those elements instead of the samples: they have this
    operation as their `domain`. A column holds an element's owner (its sample), its links and its
    features, as in `SetElements`. The padding after the last element has -1 as its owner and links.

    `span` has where each sample's set starts in the `PackedSets` table, and its size. For a graph's
    edges, `nodes` is the span of its nodes.
    """

    def __init__(self, number: int, width: int, span: GraphValue, nodes: GraphValue | None) -> None:
        super().__init__((span, nodes) if nodes else (span,), (1 + width,))
        self.number, self.domain = number, self

    @AddressedKernel
    @staticmethod
    def forward(site: int, n: int) -> None:
        """Gather the elements of a batch's sets into one matrix, with a column for each element."""
        own, samples = domain(site, DOMAIN), domain(site, X_DOMAIN)[0]
        spans, nodes = values(site, X, samples), values(site, X2, samples)
        total = 0
        for sample in range(samples):
            total += int(spans[1, sample])
        own[0] = (total // MULTIPLE + 1) * MULTIPLE
        y, column, first_node = values(site, Y, own[0]), 0, 0
        width = len(y) - 1
        for sample in range(samples):
            count = int(spans[1, sample])
            rows = floats_at(own[1] + 4 * width * int(spans[0, sample]), count * width)
            for element in range(count):
                y[0, column] = sample
                for j in range(width):
                    y[1 + j, column] = rows[element * width + j]
                if len(nodes):
                    y[1, column] += np.float32(first_node)
                    y[2, column] += np.float32(first_node)
                column += 1
            first_node += int(nodes[1, sample]) if len(nodes) else 0
        for j in range(len(y)):
            for spare in range(total, own[0]):
                y[j, spare] = -1 if j <= (2 if len(nodes) else 1) else 0
