"""An environment with every kind of set at once."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence

SETS = {"choose_from": {"job": "jobs", "node": "town.map", "row": "table"}, "tables": ["table"]}
SETS |= {"hidden_size": 16}


class Everything(gymnasium.Env):
    """An action that picks what is not there raises."""

    def __init__(self, most=5):
        self._most, number = most, Box(-np.inf, np.inf, (2,))
        self.observation_space = Dict(
            clock=Discrete(4),
            jobs=Sequence(Dict(kind=Discrete(3, start=1), size=number), stack=True),
            notes=Sequence(number),
            table=Box(-np.inf, np.inf, (most, 2)),
            town=Dict(map=Graph(number, Discrete(2))),
        )
        picks = {name: Discrete(most) for name in ("job", "node", "row")}
        self.action_space = Dict(picks | {"mood": Discrete(2), "push": Box(-1, 1, (1,))})

    def _observe(self):
        rng = self.np_random
        (jobs, nodes), (notes, edges) = rng.integers(1, self._most + 1, 2), rng.integers(4, size=2)
        table = rng.normal(5, 2, (self._most, 2)) * (rng.random((self._most, 1)) < 0.6)
        table[rng.integers(self._most)] = rng.normal(5, 2, 2)
        links = rng.integers(nodes, size=(edges, 2))
        self.seen = {
            "clock": self._t,
            "jobs": {
                "kind": rng.integers(1, 4, jobs),
                "size": rng.normal(size=(jobs, 2)).astype("f"),
            },
            "notes": tuple(rng.normal(size=(notes, 2)).astype("f")),
            "table": table.astype("f"),
            "town": {
                "map": GraphInstance(
                    rng.normal(size=(nodes, 2)).astype("f"), rng.integers(2, size=edges), links
                )
            },
        }
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.seen["table"][action["row"]].any()
        reward = self.seen["jobs"]["size"][action["job"], 0]
        reward += self.seen["town"]["map"].nodes[action["node"], 1]
        self._t += 1
        return self._observe(), float(reward), False, self._t == 3, {}


def shuffled(seen, rng):
    """The same sets in another order, and for each action where its elements have come from."""
    (nodes, edges, links), size = seen["town"]["map"], len(seen["jobs"]["kind"])
    job, node, row, edge = map(rng.permutation, (size, len(nodes), len(seen["table"]), len(edges)))
    return seen | {
        "jobs": {key: values[job] for key, values in seen["jobs"].items()},
        "notes": seen["notes"][::-1],
        "table": seen["table"][row],
        "town": {"map": GraphInstance(nodes[node], edges[edge], np.argsort(node)[links[edge]])},
    }, {"job": job, "node": node, "row": row}
