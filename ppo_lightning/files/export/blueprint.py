"""A policy as plain values and arrays, from which the NumPy file and the C file are written."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple
from torch import Tensor, nn

from ppo_lightning import torch_private
from ppo_lightning.envs.layout import AGENT
from ppo_lightning.envs.observations import is_categorical
from ppo_lightning.envs.spaces import Leaf
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.cast import Part
from ppo_lightning.policy.distributions import ActionHead
from ppo_lightning.policy.encoders import FlatEncoder, ImageEncoder, Joined
from ppo_lightning.policy.images import Convolutions, Pixels
from ppo_lightning.policy.memory import Recurrent
from ppo_lightning.policy.networks import Network
from ppo_lightning.policy.policy import Policy

# Each has a "kind". `numpy_runtime.py` shows what the other entries mean.
Step = dict[str, Any]
Blueprint = dict[str, Any]
_PLAIN_LAYERS: dict[type, str] = {nn.Tanh: "tanh", nn.ReLU: "relu", nn.Flatten: "flatten"}


def blueprint_of(part: Part) -> Blueprint:
    policy, layout = part.policy, part.policy.layout
    parts = [policy, policy.head, policy.observation_statistics, *policy.actor.modules()]
    is_stock = (type(policy), type(policy.head), type(policy.actor)) == (
        Policy,
        ActionHead,
        Network,
    )
    if not is_stock or any(map(torch_private.has_own_forward, parts)):
        raise _cannot("a policy that has been altered")
    if torch_private.kind_of_hooks(parts) == "forward hooks":
        raise _cannot("forward hooks")
    actions, mask = layout.actions, layout.observations.mask_leaf
    if policy.head.has_own_distribution:
        raise _cannot("network.distribution")
    return {
        "inputs": list(_inputs(part, policy.actor.encoder)),
        "memory": _memory(policy.actor.memory),
        "body": list(_layers(policy.actor.body)),
        "segments": actions.segments,
        "mask": mask and _place(policy, mask),
        "trained_with_masks": bool(policy.trained_with_masks),
        "mapping": actions.mapping,
        "action": _nesting(actions.space, iter(actions.leaves), actions.columns),
    }


def _cannot(what: str) -> PPOError:
    return PPOError(f"A .py or a .c file cannot hold {what}. Export to .onnx or .pt2 instead.")


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().float().numpy(force=True))


def _place(policy: Policy, leaf: Leaf) -> Step:
    number, path = (
        policy.layout.observations.leaves.index(leaf),
        leaf.path[len(policy.layout.root) :],
    )
    return {"number": number, "path": list(path), "shape": list(leaf.shape)}


def _inputs(part: Part, encoder: Any) -> Iterator[Step]:
    """In the order in which their features stand side by side."""
    policy, layout = part.policy, part.policy.layout.observations
    if type(encoder) is Joined:
        for one in encoder:
            yield from _inputs(part, one)
    elif type(encoder) is ImageEncoder:
        image = _place(policy, layout.images[encoder.index])
        yield {"kind": "image", **image, "layers": list(_layers(encoder.cnn))}
    elif type(encoder) is FlatEncoder:
        flat = [leaf for leaf in layout.public if leaf in layout.columns]
        for leaf in sorted(flat, key=is_categorical):
            if part.place is not None and leaf.path == (AGENT,):
                yield {
                    "kind": "constant",
                    "values": np.float32(np.arange(leaf.space.n) == part.place),
                }
            elif is_categorical(leaf):
                categories = {"start": leaf.start, "categories": leaf.categories}
                yield {"kind": "one_hot", **_place(policy, leaf), **categories}
            else:
                statistics, columns = policy.observation_statistics, layout.columns[leaf]
                yield {
                    "kind": "numbers",
                    **_place(policy, leaf),
                    "transform": statistics.transform[:, columns],
                    "needs_float64": bool(statistics.needs_float64[columns].any()),
                }
    else:
        raise _cannot("your own encoder, or your own actor on more than a vector")


def _layers(module: Any) -> Iterator[Step]:
    kind = type(module)
    if kind in (nn.Sequential, Convolutions):
        for child in module:
            yield from _layers(child)
    elif kind in _PLAIN_LAYERS:
        yield {"kind": _PLAIN_LAYERS[kind]}
    elif kind is nn.Linear:
        bias = module.weight.new_zeros(len(module.weight)) if module.bias is None else module.bias
        yield {"kind": "linear", "weight": _array(module.weight), "bias": _array(bias)}
    elif kind is Pixels:
        order = [0, 1, 2, 3, 4] if module.channels_first else [0, 1, 4, 2, 3]
        yield {
            "kind": "pixels",
            "shape": module.shape,
            "order": order,
            "scale": float(module.scale),
        }
    elif kind is nn.Conv2d and (module.groups, module.dilation) == (1, (1, 1)):
        sizes = {"stride": module.stride[0], "padding": module.padding[0]}
        yield {
            "kind": "convolution",
            "weight": _array(module.weight),
            "bias": _array(module.bias),
            **sizes,
        }
    elif kind is nn.GroupNorm and module.num_groups == 1:
        yield {
            "kind": "normalization",
            "weight": _array(module.weight),
            "bias": _array(module.bias),
            "epsilon": module.eps,
        }
    elif kind not in (nn.Identity, nn.Dropout):
        raise _cannot(f"a layer of the kind {kind.__name__}")


def _memory(memory: Any) -> Step | None:
    if memory is None:
        return None
    if type(memory) is not Recurrent:
        raise _cannot("your own memory")
    rnn: Any = memory.rnn
    return {
        "kind": "lstm" if isinstance(rnn, nn.LSTM) else "gru",
        "state_size": memory.state_size,
        "input": {"weight": _array(rnn.weight_ih_l0), "bias": _array(rnn.bias_ih_l0)},
        "hidden": {"weight": _array(rnn.weight_hh_l0), "bias": _array(rnn.bias_hh_l0)},
    }


def _nesting(space: Space, leaves: Iterator[Leaf], columns: dict[Leaf, slice]) -> Step:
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
