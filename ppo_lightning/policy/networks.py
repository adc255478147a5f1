"""Builds the actor and the critic, each from an encoder, an optional recurrent layer and a body."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.envs.spaces.layout import SpaceLayout
from ppo_lightning.envs.spaces.sets import PackedSets
from ppo_lightning.errors import PPOError
from ppo_lightning.policy.initialization import initialize, spread_biases
from ppo_lightning.policy.inputs import ObservationNester, encoder_for
from ppo_lightning.policy.memory import CustomMemory, Memory, RecurrentMemory
from ppo_lightning.policy.modes import evaluating
from ppo_lightning.policy.sets import ElementScorer, unpack
from ppo_lightning.settings.options import NetworkOptions, Settings
from ppo_lightning.settings.references import resolve
from ppo_lightning.torch_private import tree_map_only

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
# A small last layer makes the first policy nearly the same in every state.
_OUTPUT_GAINS = {"actor": 0.01, "critic": 1.0}


class Network(nn.Module):
    """An actor or a critic: an encoder, an optional recurrent layer (`memory`) and a body.

    The body is an MLP, or the user's module. `forward` runs the body alone, from features to the
    logits and means, or to the value. `Policy` calls the other two parts.
    """

    log_std: nn.Parameter
    # Only in an actor: an `ElementScorer` for each action that picks an element of a set.
    scorers: nn.ModuleList

    def __init__(self, encoder: nn.Module | None, memory: Memory | None, body: nn.Module) -> None:
        super().__init__()
        self.encoder, self.memory, self.body = encoder, memory, body
        self.state_size = memory.state_size if memory else 0

    def forward(self, features: Any) -> Tensor:
        body = self.body
        # The features may be shared with the rollout or the other network, so a body that might
        # change them in place gets a copy. Nested features are copies already.
        only_reads = type(body) is nn.Sequential and len(body) and type(body[0]) is nn.Linear
        return body(
            features if only_reads or isinstance(features, dict | tuple) else features.clone()
        )

    def scale_outputs(self, factor: float) -> None:
        """Multiply the network's outputs by `factor`, by rescaling its last linear layer in place.

        Nothing changes if that layer is frozen, or if a custom network may end in something else.
        """
        last = self.body
        # Only in a plain `Sequential` is the last layer known to run last.
        while type(last) is nn.Sequential and len(last):
            last = last[-1]
        if type(last) is nn.Linear and all(one.requires_grad for one in last.parameters()):
            for parameter in last.parameters():
                parameter.detach().mul_(factor)


def build_networks(
    layout: SpaceLayout, settings: Settings, outputs: int
) -> tuple[Network, Network]:
    """Build the actor, with `outputs` outputs, and the critic, and return them in that order.

    Each part's width is found by passing a dummy batch through it, which also initialises lazy
    layers.
    """
    observations, options = layout.observations, settings.network
    # Each dummy set has one element or edge, in case a network fails on empty sets.
    dummy_sets = [
        (torch.zeros(1, len(one.empty.T)), *torch.tensor([[0, 0], [1, 1]]))
        for one in observations.sets
    ]
    blank = (
        observations.allocate(2)
        .to(None)
        ._replace(sets=tuple(PackedSets(*one) for one in dummy_sets))
    )
    blank = unpack(blank, observations)
    custom = _custom_module(options, "encoder")

    encoder_of = functools.partial(encoder_for, observations, settings)

    def encoder(role: str) -> nn.Module | None:
        """Build the encoder of the "actor" or the "critic". A critic that only shares has none."""
        leaves = observations.public if role == "actor" else observations.inputs
        if role == "critic" and options.share_encoder:
            return encoder_of(observations.critic_only)
        if custom is not None:
            own = [leaf for leaf in leaves if leaf in observations.critic_only]
            return encoder_of(own, custom if role == "actor" else copy.deepcopy(custom))
        # A user's body gets the nested observation, unless features are needed or it is one vector.
        body_takes_observation = getattr(options, role) is not None and not (
            options.memory is not None or options.share_encoder or observations.vector_shape
        )
        return (
            ObservationNester(observations, leaves)
            if body_takes_observation
            else encoder_of(leaves)
        )

    def encode(part: nn.Module) -> Any:
        """Return an encoder's features for the dummy batch."""
        with _trial_forward(
            part, "encoder", ObservationNester(observations, observations.public)(blank)
        ):
            return part(blank)

    actor_encoder = encoder("actor")
    assert actor_encoder is not None
    features = encode(actor_encoder)
    actor = _build_network("actor", actor_encoder, features, outputs, options)
    n_gaussian = layout.actions.n_gaussian if options.distribution is None else 0
    actor.log_std = nn.Parameter(
        torch.full((n_gaussian,), options.log_std_init),
        requires_grad=options.learn_std and n_gaussian > 0,
    )
    if layout.pointers:
        scorers = (
            ElementScorer(observations, one.number, settings.sets) for one in layout.pointers
        )
        actor.scorers = nn.ModuleList(scorers)
    critic_encoder = encoder("critic")
    if critic_encoder is not None:
        own = encode(critic_encoder)
        features = torch.cat([features, own], 1) if options.share_encoder else own
    return actor, _build_network("critic", critic_encoder, features, 1, options)


def hidden_sizes_of(role: str, options: NetworkOptions) -> Sequence[int]:
    """Return the widths of the hidden layers of the "actor" or the "critic"."""
    own = options.critic_hidden_sizes if role == "critic" else None
    return options.hidden_sizes if own is None else own


def _build_network(
    role: str, encoder: nn.Module | None, features: Any, outputs: int, options: NetworkOptions
) -> Network:
    """Build the "actor" or the "critic" on top of `encoder`, which gave the dummy batch `features`.

    A user's body whose width differs from `outputs` gets a final linear layer.
    """
    memory: Memory | None = None
    if isinstance(options.memory, str):
        memory = RecurrentMemory(options.memory, features.shape[1], options.memory_size)
        features = torch.zeros(len(features), features.shape[1] + options.memory_size)
    elif options.memory is not None:
        memory, features = _build_custom_memory(role, features, options)
    body = _custom_module(options, role)
    if body is None:
        widths = [features.shape[1], *hidden_sizes_of(role, options)]
        body = nn.Sequential()
        for inputs, width in itertools.pairwise(widths):
            body.append(initialize(nn.Linear(inputs, width)))
            body.extend([nn.LayerNorm(width)] if options.layer_norm else [])
            body.append(ACTIVATIONS[options.activation]())
        if options.layer_norm and len(body):
            spread_biases(body[0])
        body.append(initialize(nn.Linear(widths[-1], outputs), _OUTPUT_GAINS[role]))
        return Network(encoder, memory, body)
    with _trial_forward(body, role, features):
        width = body(features).reshape(2, -1).shape[1]
    if width != outputs:
        last = initialize(nn.Linear(width, outputs), _OUTPUT_GAINS[role])
        body = nn.Sequential(body, nn.Flatten(), last)
    return Network(encoder, memory, body)


def _build_custom_memory(
    role: str, features: Tensor, options: NetworkOptions
) -> tuple[Memory, Tensor]:
    """Build and check the user's recurrent layer, and return it with its output for `features`."""
    cell = _custom_module(options, "memory", features.shape[1])
    size = getattr(cell, "state_size", None)
    if cell is None or not isinstance(size, int) or size < 1:
        raise PPOError("network.memory needs a state_size: the length of its hidden state.")
    if role == "critic" and cell is options.memory:
        cell = copy.deepcopy(cell)
    memory, state = CustomMemory(cell, size), torch.zeros(len(features), size)
    with _trial_forward(
        memory, "memory", (features, state), "a tensor of outputs and the next state"
    ):
        features, next_state = memory(features, state)
    if next_state.shape != state.shape:
        raise PPOError(
            f"network.memory has a state_size of {size}, but gives a state of shape "
            f"{['batch', *next_state.shape[1:]]}."
        )
    return memory, features


def _custom_module(options: NetworkOptions, role: str, *arguments: int) -> nn.Module | None:
    """Return the user's module for the setting `network.<role>`, or None if there is none.

    A class or a factory is called with `arguments`. An instance is returned as it is.
    """
    given = resolve(getattr(options, role), f"network.{role}")
    if given is None or isinstance(given, nn.Module):
        return given
    try:
        made = given(*arguments)
    except TypeError as error:
        raise PPOError(f"network.{role} cannot be made: {error}.") from error
    if not isinstance(made, nn.Module):
        raise PPOError(f"network.{role} must be an nn.Module, not {made!r:.80}.")
    return made


@contextlib.contextmanager
def _trial_forward(
    module: nn.Module, role: str, inputs: Any, result: str = "one tensor"
) -> Iterator[None]:
    """Run a block as a trial forward pass, and turn its failure into a `PPOError` with the shapes.

    The block runs without gradients and in evaluation mode, so running statistics do not change.
    """
    try:
        with torch.no_grad(), evaluating(module):
            yield
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        shapes = tree_map_only(Tensor, lambda x: ["batch", *x.shape[1:]], inputs)
        raise PPOError(
            f"network.{role} must turn its input, {shapes}, into {result} with a row for each "
            f"observation. It failed with: {error}"
        ) from error


def weight_signature(network: nn.Module) -> float:
    """Return a checksum of a network's weights, to detect that they have changed.

    The weights are first rounded to bfloat16, so that a change of precision does not count.
    """
    return sum(float(p.detach().bfloat16().float().norm()) for p in network.parameters())


class LastHiddenLayer:
    """Captures the activations of a network's last hidden layer, with forward hooks.

    Within `watching`, `latest` is the most recent input to any linear layer of the network's body,
    or to the body itself if it has no linear layer.
    """

    latest: Tensor | None = None

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.latest = inputs[0]

    @contextlib.contextmanager
    def watching(self, network: Network) -> Iterator[None]:
        """Record `latest` during each forward pass of `network` in the block, and then clear it."""
        linears: list[nn.Module] = [
            layer for layer in network.body.modules() if isinstance(layer, nn.Linear)
        ]
        with contextlib.ExitStack() as hooks:
            for layer in linears or [network.body]:
                hooks.enter_context(layer.register_forward_pre_hook(self._keep))
            yield
        self.latest = None
