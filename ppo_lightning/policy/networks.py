"""The actor and the critic: an encoder, perhaps a memory, and a body."""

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

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
# A small last layer makes the first policy nearly the same in every state.
_OUTPUT_GAINS = {"actor": 0.01, "critic": 1.0}


class Network(nn.Module):
    """`forward` is the body alone, from features to the logits and means, or to the value."""

    log_std: nn.Parameter
    # Of an actor, for each action that picks an element.
    scorers: nn.ModuleList

    def __init__(self, encoder: nn.Module | None, memory: Memory | None, body: nn.Module) -> None:
        super().__init__()
        self.encoder, self.memory, self.body = encoder, memory, body
        self.state_size = memory.state_size if memory else 0

    def forward(self, features: Any) -> Tensor:
        body = self.body
        # The features may be the rollout's own, or the other network's too. So a body gets a copy
        # to change in place, unless it surely does not. Nested ones are copies already.
        only_reads = type(body) is nn.Sequential and type(next(iter(body), None)) is nn.Linear
        return body(
            features if only_reads or isinstance(features, dict | tuple) else features.clone()
        )


def build_networks(
    layout: SpaceLayout, settings: Settings, outputs: int
) -> tuple[Network, Network]:
    """Widths are found by passing a blank batch through each part, which also fills lazy layers."""
    observations, options = layout.observations, settings.network
    # Each set has an element or an edge, in case a network cannot do without.
    ones = [
        (torch.zeros(1, len(one.empty.T)), *torch.tensor([[0, 0], [1, 1]]))
        for one in observations.sets
    ]
    blank = observations.allocate(2).to(None)._replace(sets=tuple(PackedSets(*one) for one in ones))
    blank = unpack(blank, observations)
    custom = _custom(options, "encoder")

    encoder_of = functools.partial(encoder_for, observations, settings)

    def encoder(role: str) -> nn.Module | None:
        leaves = observations.public if role == "actor" else observations.inputs
        if role == "critic" and options.share_encoder:
            return encoder_of(observations.critic_only)
        if custom is not None:
            own = [leaf for leaf in leaves if leaf in observations.critic_only]
            return encoder_of(own, custom if role == "actor" else copy.deepcopy(custom))
        # A lone vector is flat already.
        comes_first = getattr(options, role) is not None and not (
            options.memory is not None or options.share_encoder or observations.vector_shape
        )
        return ObservationNester(observations, leaves) if comes_first else encoder_of(leaves)

    def encode(part: nn.Module) -> Any:
        with _trying(part, "encoder", ObservationNester(observations, observations.public)(blank)):
            return part(blank)

    actor_encoder = encoder("actor")
    assert actor_encoder is not None
    features = encode(actor_encoder)
    actor = _network("actor", actor_encoder, features, outputs, options)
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
    return actor, _network("critic", critic_encoder, features, 1, options)


def hidden_sizes_of(role: str, options: NetworkOptions) -> Sequence[int]:
    own = options.critic_hidden_sizes if role == "critic" else None
    return options.hidden_sizes if own is None else own


def _network(
    role: str, encoder: nn.Module | None, features: Any, outputs: int, options: NetworkOptions
) -> Network:
    memory: Memory | None = None
    if isinstance(options.memory, str):
        memory = RecurrentMemory(options.memory, features.shape[1], options.memory_size)
        features = torch.zeros(len(features), features.shape[1] + options.memory_size)
    elif options.memory is not None:
        memory, features = _users_memory(role, features, options)
    body = _custom(options, role)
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
    with _trying(body, role, features):
        width = body(features).reshape(2, -1).shape[1]
    if width != outputs:
        last = initialize(nn.Linear(width, outputs), _OUTPUT_GAINS[role])
        body = nn.Sequential(body, nn.Flatten(), last)
    return Network(encoder, memory, body)


def _users_memory(role: str, features: Tensor, options: NetworkOptions) -> tuple[Memory, Tensor]:
    """The memory, and a batch of what it gives."""
    cell = _custom(options, "memory", features.shape[1])
    size = getattr(cell, "state_size", None)
    if cell is None or not isinstance(size, int) or size < 1:
        raise PPOError("network.memory needs a state_size: how many numbers it carries along.")
    if role == "critic" and cell is options.memory:
        cell = copy.deepcopy(cell)
    memory, state = CustomMemory(cell, size), torch.zeros(len(features), size)
    with _trying(memory, "memory", (features, state), "a tensor of outputs and the next state"):
        features, next_state = memory(features, state)
    if next_state.shape != state.shape:
        raise PPOError(
            f"network.memory has a state_size of {size}, but gives a state of shape "
            f"{['batch', *next_state.shape[1:]]}."
        )
    return memory, features


def _custom(options: NetworkOptions, role: str, *arguments: int) -> nn.Module | None:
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
def _trying(
    module: nn.Module, role: str, inputs: Any, result: str = "one tensor"
) -> Iterator[None]:
    """A trial run, which leaves no trace in running statistics and explains a misfit."""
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
    """A number that changes with the weights, and not with their precision."""
    return sum(float(p.detach().bfloat16().float().norm()) for p in network.parameters())


class LastHiddenLayer:
    """While it watches a network, `latest` is what last entered one of its linear layers."""

    latest: Tensor | None = None

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.latest = inputs[0]

    @contextlib.contextmanager
    def watching(self, network: Network) -> Iterator[None]:
        linears: list[nn.Module] = [
            layer for layer in network.body.modules() if isinstance(layer, nn.Linear)
        ]
        with contextlib.ExitStack() as hooks:
            for layer in linears or [network.body]:
                hooks.enter_context(layer.register_forward_pre_hook(self._keep))
            yield
        self.latest = None
