"""Carry a trained policy's weights over to a policy with other spaces, or wider layers.

Every input and output has a label that says what it means. Weights follow their labels, and a new
input starts with weights of 0, so the policy acts as it did until it trains.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.columns import Columns, is_categorical
from ppo_lightning.envs.spaces import Leaf
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.encoders import FlatEncoder, ImageEncoder, Joined
from ppo_lightning.policy.memory import Recurrent
from ppo_lightning.policy.networks import Network
from ppo_lightning.policy.normalization import UNSEEN
from ppo_lightning.policy.policy import Policy
from ppo_lightning.policy.sets import ElementEncoder, Messages, SetEncoder

Labels = list[Any]


def _numbers(leaf: Leaf) -> Labels:
    return [(leaf.name, place) for place in np.ndindex(leaf.shape)]


def _categories(leaf: Leaf) -> Labels:
    ranges = (
        range(start, start + count)
        for start, count in zip(leaf.start, leaf.categories, strict=True)
    )
    return [
        (*label, value) for label, own in zip(_numbers(leaf), ranges, strict=True) for value in own
    ]


def _units(name: Hashable, count: int) -> Labels:
    return [(name, unit) for unit in range(count)]


class _Axes:
    """For each of a policy's weights, under a name that other leaves do not shift: the tensor, and
    the labels of its outputs and its inputs. Where those are None, they go by their places.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._layout = policy, policy.layout.observations
        self._labels: dict[Tensor, tuple[Labels | None, Labels | None]] = {}
        self._names: dict[Tensor, Hashable] = {}
        encoded = self._encoder(policy.actor.encoder, "actor")
        self._network(policy.actor, encoded, self._outputs())
        own = self._encoder(policy.critic.encoder, "critic")
        if policy.settings.network.share_encoder:
            own = None if own is None or encoded is None else encoded + own
        self._network(policy.critic, own, None)
        for pointer, scorer in zip(
            policy.layout.pointers, getattr(policy.actor, "scorers", ()), strict=True
        ):
            self._name(scorer, ("scorer", pointer.leaf.name))
            self._elements(scorer.encoder, None)
        self.weights = {
            self._names.get(weight, name): (weight, *self._labels.get(weight, (None, None)))
            for name, weight in policy.state_dict(keep_vars=True).items()
            if name.startswith(("actor.", "critic.")) and torch.is_tensor(weight)
        }

    def _name(self, module: nn.Module, name: Hashable) -> None:
        self._names |= {
            weight: (name, own) for own, weight in module.state_dict(keep_vars=True).items()
        }

    def _outputs(self) -> Labels:
        actions, pointers = self._policy.layout.actions, self._policy.layout.pointers
        chosen, query = (
            [pointer.leaf for pointer in pointers],
            self._policy.settings.sets.hidden_size,
        )
        means = [
            label
            for leaf in actions.columns
            if leaf not in actions.categorical
            for label in _numbers(leaf)
        ]
        if not self._policy.head.has_own_distribution:
            self._labels[self._policy.actor.log_std] = means, None
        logits = (
            _units((leaf.name, "query"), query) if leaf in chosen else _categories(leaf)
            for leaf in actions.categorical
        )
        return [label for own in logits for label in own] + means

    def _encoder(self, encoder: Any, role: str) -> Labels | None:
        """Those of its features. They are not known if a user's network makes or reads them."""
        if encoder is None:
            return []
        if isinstance(encoder, FlatEncoder):
            dense = [
                label
                for leaf in encoder.leaves
                if not is_categorical(leaf)
                for label in _numbers(leaf)
            ]
            return dense + [
                label
                for leaf in filter(is_categorical, encoder.leaves)
                for label in _categories(leaf)
            ]
        if isinstance(encoder, ImageEncoder):
            self._name(encoder, (role, encoder.leaf.name))
            return _units((encoder.leaf.name, role), encoder.width)
        if isinstance(encoder, Joined):
            parts = [self._encoder(part, role) for part in encoder]
            return None if None in parts else [label for part in parts for label in part or ()]
        if not isinstance(encoder, SetEncoder):
            return None
        context, pooled = self._encoder(encoder.plain, role) or [], []
        for own in encoder.encoders:
            name = self._layout.sets[own.number].name
            context += [
                (name, "size"),
                *((name, "mean", x) for x in self._encoder(own.read, role) or ()),
            ]
            pooled += [
                x
                for kind in ("mean", "max")
                for x in _units((name, role, kind), own.second.out_features)
            ]
        for own in encoder.encoders:
            self._name(own, (role, self._layout.sets[own.number].name))
            self._elements(own, context)
        return context + pooled

    def _elements(self, encoder: ElementEncoder, context: Labels | None) -> None:
        self._labels[encoder.first.weight] = None, self._encoder(encoder.read, "")
        self._labels[encoder.context.weight] = None, context
        for layer in encoder.messages:
            if isinstance(layer, Messages) and layer.edges is not None:
                self._labels[layer.edges.weight] = None, self._encoder(encoder.read_edges, "")

    def _network(self, network: Network, inputs: Labels | None, outputs: Labels | None) -> None:
        if isinstance(network.memory, Recurrent):
            self._labels[network.memory.rnn.all_weights[0][0]] = None, inputs
            inputs = inputs and inputs + _units("memory", network.memory.rnn.hidden_size)
        role = "actor" if network is self._policy.actor else "critic"
        if getattr(self._policy.settings.network, role) is not None:
            return
        layers = [layer for layer in network.body.modules() if isinstance(layer, nn.Linear)]
        knows_inputs = inputs is not None and len(inputs) == layers[0].in_features
        for layer in layers:
            ins = inputs if layer is layers[0] else _units("hidden", layer.in_features)
            outs = outputs if layer is layers[-1] else _units("hidden", layer.out_features)
            outs = outs if outs and len(outs) == layer.out_features else None
            self._labels[layer.weight] = (
                outs,
                ins if layer is not layers[0] or knows_inputs else None,
            )
            self._labels[layer.bias] = outs, None
        for norm in (one for one in network.body.modules() if isinstance(one, nn.LayerNorm)):
            units = _units("hidden", len(norm.weight)), None
            self._labels |= {norm.weight: units, norm.bias: units}


def _matched(old: Sequence[Any], new: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The places, in each, of the labels that both have."""
    place_of = {label: place for place, label in enumerate(old)}
    pairs = [(place_of[label], place) for place, label in enumerate(new) if label in place_of]
    sources, targets = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
    return sources, targets


@torch.no_grad()
def carry(old: Policy, new: Policy) -> list[str]:
    """It gives a phrase for each thing that has changed."""
    changes, theirs = list(_changes(old, new)), _Axes(old).weights
    for name, (weight, outputs, inputs) in _Axes(new).weights.items():
        if name not in theirs:
            if isinstance(name, str):
                raise PPOError(f"The network cannot change: the checkpoint has no {name}.")
            continue
        source, old_outputs, old_inputs = theirs.pop(name)
        if outputs and old_outputs and outputs[0][0] == "hidden" and len(outputs) < len(source):
            raise PPOError(f"The network cannot change to narrower layers, as {name} would.")
        if inputs and old_inputs:
            (taken, put), narrow = _matched(old_inputs, inputs), source
            source = narrow.new_zeros(len(narrow), len(inputs)).index_copy(1, put, narrow[:, taken])
        if outputs is not None and old_outputs is not None and source.shape[1:] == weight.shape[1:]:
            source = _with_outputs(weight, source, old_outputs, outputs)
        if source.shape != weight.shape:
            raise PPOError(
                f"The network cannot change: {name} has shape {tuple(source.shape)} in the "
                f"checkpoint and {tuple(weight.shape)} here. Only the built-in layers can grow."
            )
        weight.copy_(source)
    for name in (name for name in theirs if isinstance(name, str)):
        raise PPOError(f"The network cannot change: the checkpoint also has {name}.")
    for role in ("actor", "critic"):
        if getattr(new.settings.network, role) is None:
            _keep_norms(getattr(old, role).body, getattr(new, role).body)
    new.trained_with_masks.copy_(old.trained_with_masks)
    _keep_commands(old, new)
    _carry_statistics(old, new)
    return changes


def _with_outputs(weight: Tensor, source: Tensor, old: Labels, new: Labels) -> Tensor:
    """A new category gets the mean of the others, so it is tried, and is never the likeliest."""
    (taken, put), result, known = _matched(old, new), weight.clone(), set(old)
    result[put] = source[taken]
    for place, label in enumerate(new):
        if len(label) == 3 and label not in known:
            kin = [k for k in put.tolist() if new[k][:2] == label[:2]]
            result[place] = result[kin].mean(0) if kin else result[place]
    return result


def _keep_norms(old: Any, new: Any) -> None:
    """New units sit at their layer's mean, and the old ones make up for the variance so lost."""
    for before, layer, norm in zip(old, new, new[1:], strict=False):
        if isinstance(norm, nn.LayerNorm) and (kept := len(before.bias)) < len(layer.bias):
            stretch = (len(layer.bias) / kept) ** 0.5
            # Otherwise the new units would stay alike for ever.
            norm.bias[kept:] = torch.linspace(0.01, 1, len(layer.bias) - kept)
            norm.weight[:kept] /= stretch
            for tensor in (layer.weight, layer.bias):
                tensor[kept:] = tensor[:kept].mean(0)
                tensor *= stretch


def _keep_commands(old: Policy, new: Policy) -> None:
    """Within other bounds, the same command is another action."""
    before = {
        label: old.layout.actions.mapping[:2, column]
        for leaf, columns in old.layout.actions.columns.items()
        for label, column in zip(_numbers(leaf), range(columns.start, columns.stop), strict=True)
    }
    actions = new.layout.actions
    labels = [label for leaf in actions.columns for label in _numbers(leaf)]
    for k in range(-actions.n_gaussian, 0):
        (scale, offset), (old_scale, old_offset) = (
            actions.mapping[:2, k],
            before.get(labels[k], actions.mapping[:2, k]),
        )
        if (scale, offset) == (old_scale, old_offset) or not (scale and old_scale):
            continue
        if new.settings.network.actor is not None or new.head.has_own_distribution:
            raise PPOError(
                "The action's bounds cannot change under your own actor or distribution."
            )
        last: Any = new.actor.body[-1]  # type: ignore[index]
        last.weight[k] *= old_scale / scale
        last.bias[k] = (last.bias[k] * old_scale + old_offset - offset) / scale
        new.actor.log_std[k] += np.log(old_scale / scale)


def _carry_statistics(old: Policy, new: Policy) -> None:
    """The scale of the rewards is not carried, since those may be in other units now."""

    def by_name(policy: Policy) -> dict[str, tuple[Any, Labels]]:
        layouts: list[Columns] = [policy.layout.observations, *policy.layout.observations.sets]
        return {
            getattr(layout, "name", ""): (
                own,
                [x for leaf in layout.columns for x in _numbers(leaf)],
            )
            for layout, own in zip(layouts, policy.all_statistics, strict=True)
        }

    theirs = by_name(old)
    for name, (statistics, labels) in by_name(new).items():
        if name not in theirs:
            continue
        source, old_labels = theirs[name]
        if labels == old_labels:
            statistics.load_state_dict(source.state_dict())
        elif source.moments.samples:
            taken, put = (places.numpy() for places in _matched(old_labels, labels))
            mean, variance = np.zeros(len(labels)), np.full(len(labels), UNSEEN)
            mean[put], variance[put] = source.moments.mean[taken], source.moments.variance[taken]
            statistics.assign(Moments(source.moments.samples, mean, variance))


def _changes(old: Policy, new: Policy) -> Iterator[str]:
    were_first = {leaf.name: leaf.channels_first for leaf in old.layout.observations.images}
    for leaf in new.layout.observations.images:
        if len(leaf.shape) > 2 and were_first.get(leaf.name) is (not leaf.channels_first):
            raise PPOError(
                f"network.channels cannot change: the checkpoint has those of {leaf.name} "
                f"{'last' if leaf.channels_first else 'first'}."
            )
    for part in ("observations", "actions"):
        before, after = (
            {leaf.name: leaf.space for leaf in getattr(policy.layout, part).leaves}
            for policy in (old, new)
        )
        # A group's policy always has the agent's place in common.
        shared = [name for name in before.keys() & after.keys() if name != "observation.agent"]
        if not shared:
            raise PPOError(
                f"The checkpoint's {part} are {list(before)}, and none of those is among "
                f"{list(after)}, so nothing of its policy would be kept."
            )
        for name in {**before, **after}:
            if name not in before:
                yield f"{name} is new" + ", and starts with no effect" * (part == "observations")
            elif name not in after:
                yield f"{name} is dropped"
            elif before[name] != after[name]:
                if type(before[name]) is not type(after[name]) or len(
                    before[name].shape or ()
                ) != len(after[name].shape or ()):
                    raise PPOError(
                        f"The {name} space cannot go from {before[name]} to {after[name]}."
                    )
                yield f"{name} has gone from {before[name]} to {after[name]}"
