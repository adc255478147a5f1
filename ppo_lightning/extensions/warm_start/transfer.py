"""Transfers a trained policy's weights to a policy with other spaces, or wider layers.

Every input and output has a label that says what it means. Weights follow their labels, and a new
input starts with weights of 0, so the policy acts as it did until it trains. That is then checked.
"""

from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.algorithm.moments import Moments
from ppo_lightning.envs.spaces.columns import ColumnLayout, is_categorical
from ppo_lightning.errors import PPOError
from ppo_lightning.extensions.warm_start.comparison import SAMPLES, count_differences
from ppo_lightning.extensions.warm_start.labels import LabelledPolicy, Labels, matched
from ppo_lightning.policy.encoders import ConcatenatedEncoders, FlatEncoder, ImageEncoder
from ppo_lightning.policy.memory import RecurrentMemory
from ppo_lightning.policy.networks import Network
from ppo_lightning.policy.normalization import UNSEEN
from ppo_lightning.policy.saturation import ActionSaturation, match_saturations
from ppo_lightning.policy.sets import ElementEncoder, MessagePassing, SetEncoder
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.rules import fields_of


def _units(name: Hashable, count: int) -> Labels:
    """Return an identifier (name, index) per unit of a layer, to match units in a warm start."""
    return [(name, unit) for unit in range(count)]


class _AxisLabels:
    """Labels the rows and columns of a policy's weights by meaning, for a warm start.

    A row or column is copied between two policies where its label is the same in both.

    Attributes:
        weights: Each tensor with the labels of its outputs and of its inputs, under a name that
            does not change when other parts of a space are added or removed. Where labels are
            None, that axis is matched by position.
    """

    def __init__(self, labelled: LabelledPolicy) -> None:
        policy, self._numbers, self._categories = (
            labelled.policy,
            labelled.numbers,
            labelled.categories,
        )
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
        """Give a module's weights a `name` by which a warm start finds them in both policies.

        It replaces their position in the state dict, which can differ between the two.
        """
        self._names |= {
            weight: (name, own) for own, weight in module.state_dict(keep_vars=True).items()
        }

    def _outputs(self) -> Labels:
        """Return an identifier for each actor output, logits first, for matching in a warm start.

        The entries of `log_std` get the identifiers of their means.
        """
        actions, pointers = self._policy.layout.actions, self._policy.layout.pointers
        chosen, query = (
            [pointer.leaf for pointer in pointers],
            self._policy.settings.sets.hidden_size,
        )
        means = self._numbers(
            *(leaf for leaf in actions.columns if leaf not in actions.categorical)
        )
        if not self._policy.head.has_custom_distribution:
            self._labels[self._policy.actor.log_std] = means, None
        logits = (
            _units((leaf.name, "query"), query) if leaf in chosen else self._categories(leaf)
            for leaf in actions.categorical
        )
        return [label for own in logits for label in own] + means

    def _encoder(self, encoder: Any, role: str) -> Labels | None:
        """Label an encoder's weights for matching in a warm start, and return its features' labels.

        A label identifies the same feature in both policies. The result is None if a user's network
        makes or reads the features.
        """
        if encoder is None:
            return []
        if isinstance(encoder, FlatEncoder):
            dense = self._numbers(*(leaf for leaf in encoder.leaves if not is_categorical(leaf)))
            return dense + self._categories(*filter(is_categorical, encoder.leaves))
        if isinstance(encoder, ImageEncoder):
            self._name(encoder, (role, encoder.leaf.name))
            return _units((encoder.leaf.name, role), encoder.width)
        if isinstance(encoder, ConcatenatedEncoders):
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
        """Label the inputs of a set encoder's layers, so a warm start can match their weights."""
        self._labels[encoder.first.weight] = None, self._encoder(encoder.read, "")
        self._labels[encoder.context.weight] = None, context
        for layer in encoder.messages:
            if isinstance(layer, MessagePassing) and layer.edges is not None:
                self._labels[layer.edges.weight] = None, self._encoder(encoder.read_edges, "")

    def _network(self, network: Network, inputs: Labels | None, outputs: Labels | None) -> None:
        """Label an actor's or a critic's weights, so that a warm start can match them.

        This covers the recurrent layer's inputs and the built-in MLP.
        """
        if isinstance(network.memory, RecurrentMemory):
            self._labels[network.memory.rnn.all_weights[0][0]] = None, inputs
            inputs = inputs and inputs + _units("memory", network.memory.rnn.hidden_size)
        role = "actor" if network is self._policy.actor else "critic"
        if getattr(self._policy.settings.network, role) is not None:
            return
        body: Any = network.body
        first, last = _linears(body[0]), _linears(body[-1])
        if inputs is not None and len(inputs) != first[0].in_features:
            inputs = None
        for layer in _linears(body):
            ins = inputs if layer in first else _units("hidden", layer.in_features)
            outs = outputs if layer in last else _units("hidden", layer.out_features)
            outs = outs if outs and len(outs) == layer.out_features else None
            self._labels[layer.weight], self._labels[layer.bias] = (outs, ins), (outs, None)
        for norm in (one for one in network.body.modules() if isinstance(one, nn.LayerNorm)):
            units = _units("hidden", len(norm.weight)), None
            self._labels |= {norm.weight: units, norm.bias: units}


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def transfer_weights(old: LabelledPolicy, new: LabelledPolicy) -> list[str]:
    """Give `new` the weights and statistics of `old`, and return a phrase for each change.

    The two are then compared. A difference is refused, unless the actor has lost an input.
    """
    changes, lost = list(_changes(old, new)), list(_lost_inputs(old, new))
    _transfer_parameters(old, new)
    _preserve_env_actions(old, new)
    _transfer_statistics(old, new)
    count = count_differences(old, new)
    measured = f"its actions differ on {count} of {SAMPLES} sampled observations"
    if count and not lost:
        changes += [
            f"{name} has gone from {before!r} to {after!r}"
            for name, field in fields_of(Settings)
            if field.metadata["defines_policy"] and not field.metadata["rule"].names_code
            for before, after in [[attrgetter(name)(one.policy.settings) for one in (old, new)]]
            if before != after
        ]
        raise PPOError(
            f"init_from cannot keep the checkpoint's policy: {'; '.join([*changes, measured])}. "
            "Give the spaces, settings and networks that it was trained with."
        )
    return [*changes, *lost, *[measured] * bool(lost)]


def _transfer_parameters(source_policy: LabelledPolicy, target_policy: LabelledPolicy) -> None:
    """Copy the actor's and critic's weights by their labels, or raise if the network differs.

    Built-in layers may grow. The weights of new inputs start at 0.
    """
    old, new = source_policy.policy, target_policy.policy
    match_saturations(new, old.state_dict())
    theirs = _AxisLabels(source_policy).weights
    for name, (weight, outputs, inputs) in _AxisLabels(target_policy).weights.items():
        if name not in theirs:
            if isinstance(name, str):
                raise PPOError(f"The network cannot change: the checkpoint has no {name}.")
            continue
        source, old_outputs, old_inputs = theirs.pop(name)
        if outputs and old_outputs and outputs[0][0] == "hidden" and len(outputs) < len(source):
            raise PPOError(f"The network cannot change to narrower layers, as {name} would.")
        if inputs and old_inputs:
            (taken, put), narrow = map(torch.tensor, matched(old_inputs, inputs)), source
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
            _preserve_layer_norms(getattr(old, role).body, getattr(new, role).body)
    new.trained_with_masks.copy_(old.trained_with_masks)


def _with_outputs(weight: Tensor, source: Tensor, old: Labels, new: Labels) -> Tensor:
    """Return an output layer's `weight`, with rows copied from an earlier policy's `source`.

    Rows are matched by their identifiers in `old` and `new`. A new discrete action gets the mean of
    the others, so it is tried, and is never the likeliest.
    """
    (taken, put), result, known = matched(old, new), weight.clone(), set(old)
    result[put] = source[taken]
    for place, label in enumerate(new):
        if len(label) == 3 and label not in known:
            kin = [k for k in put.tolist() if new[k][:2] == label[:2]]
            result[place] = result[kin].mean(0) if kin else result[place]
    return result


def _preserve_layer_norms(old: Any, new: Any) -> None:
    """Adjust each widened layer before a LayerNorm, so that the old units' outputs stay the same.

    New units sit at their layer's mean, and the old ones make up for the variance so lost.
    """
    for before, layer, norm in zip(old, new, new[1:], strict=False):
        if isinstance(norm, nn.LayerNorm) and (kept := len(before.bias)) < len(layer.bias):
            stretch = (len(layer.bias) / kept) ** 0.5
            # Otherwise the new units would stay alike for ever.
            norm.bias[kept:] = torch.linspace(0.01, 1, len(layer.bias) - kept)
            norm.weight[:kept] /= stretch
            for tensor in (layer.weight, layer.bias):
                tensor[kept:] = tensor[:kept].mean(0)
                tensor *= stretch


def _preserve_env_actions(old: LabelledPolicy, new: LabelledPolicy) -> None:
    """Rescale the actor's outputs, so that it takes the same actions under new action bounds."""
    before, after, policy = old.policy.layout.actions, new.policy.layout.actions, new.policy
    taken, put = matched(old.numbers(*before.columns), new.numbers(*after.columns))
    is_gaussian = (put >= len(after.segments)) & (after.mapping[0, put] > 0)
    theirs, ours = before.mapping[:, taken[is_gaussian]], after.mapping[:, put[is_gaussian]]
    if policy.settings.network.actor is not None or policy.head.has_custom_distribution:
        if (theirs[:2] != ours[:2]).any():
            raise PPOError(
                "The action's bounds cannot change under your own actor or distribution."
            )
        return
    # The means are the last of the outputs.
    rows, body = put[is_gaussian] - after.width, policy.actor.body
    assert isinstance(body, nn.Sequential)
    ratio, shift = torch.tensor(np.stack([theirs[0], theirs[1] - ours[1]]) / ours[0]).float()
    additions = [one.beyond for one in body.modules() if isinstance(one, ActionSaturation)]
    for layer in _linears(body[-1]):
        layer.weight[rows] *= ratio[:, None]
        layer.bias[rows] = layer.bias[rows] * ratio + shift * (layer not in additions)
    policy.actor.log_std[rows] += torch.where(ratio > 0, ratio, 1).log()
    if (ours[2] < theirs[2]).any() or (ours[3] > theirs[3]).any():
        body[-1] = last = ActionSaturation(body[-1])
        limits = torch.tensor((theirs[2:] - ours[1]) / ours[0]).float()
        last.low.bias[rows], last.high.bias[rows] = limits


def _transfer_statistics(old: LabelledPolicy, new: LabelledPolicy) -> None:
    """Copy the observation statistics of the inputs that both policies have.

    The reward scale is not copied, because the rewards may be in other units now.
    """

    def by_name(one: LabelledPolicy) -> dict[str, tuple[Any, Labels]]:
        observations = one.policy.layout.observations
        layouts: list[ColumnLayout] = [observations, *observations.sets]
        return {
            getattr(layout, "name", ""): (own, one.numbers(*layout.columns))
            for layout, own in zip(layouts, one.policy.all_statistics, strict=True)
        }

    theirs = by_name(old)
    for name, (statistics, labels) in by_name(new).items():
        if name not in theirs:
            continue
        source, old_labels = theirs[name]
        if labels == old_labels:
            statistics.load_state_dict(source.state_dict())
        elif source.moments.samples:
            taken, put = matched(old_labels, labels)
            mean, variance = np.zeros(len(labels)), np.full(len(labels), UNSEEN)
            mean[put], variance[put] = source.moments.mean[taken], source.moments.variance[taken]
            statistics.assign(Moments(source.moments.samples, mean, variance))


def _lost_inputs(old: LabelledPolicy, new: LabelledPolicy) -> Iterator[str]:
    """Describe each part of the observation that a warm-started actor no longer sees in full.

    It yields one phrase for each, for a message to the user.
    """

    def seen_by_actor(one: LabelledPolicy) -> dict[str, set[Any]]:
        layout = one.policy.layout.observations
        seen = {
            leaf.name: set(one.numbers(leaf)) for leaf in layout.public if leaf in layout.columns
        }
        seen |= {leaf.name: {"image"} for leaf in layout.public if leaf in layout.images}
        for own in layout.sets:
            if own.leaf in layout.public:
                seen[own.name] = {("element", label) for label in one.numbers(*own.columns)}
        return seen

    kept = seen_by_actor(new)
    for name, labels in seen_by_actor(old).items():
        if lost := labels - kept.get(name, set()):
            part = f"{len(lost)} of the {len(labels)} numbers of " * (lost != labels)
            yield f"the actor no longer sees {part}{name}"


def _changes(old: LabelledPolicy, new: LabelledPolicy) -> Iterator[str]:
    """Describe each change in the observation and action spaces between two policies.

    It yields a phrase for each changed part, and raises if a warm start cannot handle one.
    """
    were_first = {leaf.name: leaf.channels_first for leaf in old.policy.layout.observations.images}
    for leaf in new.policy.layout.observations.images:
        if len(leaf.shape) > 2 and were_first.get(leaf.name) is (not leaf.channels_first):
            raise PPOError(
                f"network.channels cannot change: the checkpoint has those of {leaf.name} "
                f"{'last' if leaf.channels_first else 'first'}."
            )
    axes = [
        {
            leaf.name: len(leaf.shape) - one.has_frames(leaf)
            for leaf in one.policy.layout.observations.leaves + one.policy.layout.actions.leaves
        }
        for one in (old, new)
    ]
    for part in ("observations", "actions"):
        before, after = (
            {leaf.name: leaf.space for leaf in getattr(one.policy.layout, part).leaves}
            for one in (old, new)
        )
        # A group's policy always observes the agent's index, so that does not count.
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
                if type(before[name]) is not type(after[name]) or axes[0][name] != axes[1][name]:
                    raise PPOError(
                        f"The {name} space cannot go from {before[name]} to {after[name]}."
                    )
                yield f"{name} has gone from {before[name]} to {after[name]}"
