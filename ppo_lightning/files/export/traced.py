"""The policy as an ONNX or a `torch.export` file."""

import contextlib
import copy
import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.envs.arrays import zeros
from ppo_lightning.envs.layout import AGENT, OWN
from ppo_lightning.envs.observations import Observations
from ppo_lightning.envs.spaces import assemble
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.policy.cast import Part
from ppo_lightning.torch_private import tree_leaves

_CPU = torch.device("cpu")


class Standalone(nn.Module):
    """Deterministic `predict` on a batch, in operations that can be traced."""

    mapping: Tensor

    def __init__(self, part: Part) -> None:
        super().__init__()
        policy, self._place, _ = part
        self.policy = copy.deepcopy(policy).to(_CPU, torch.float32).requires_grad_(False)
        actions = policy.layout.actions
        self.register_buffer("mapping", torch.from_numpy(actions.mapping.astype(actions.dtype)))
        self.takes_mask = (
            bool(policy.trained_with_masks) and not policy.layout.observations.mask_leaf
        )

    def forward(self, observation: Any, *rest: Tensor) -> Any:
        """`rest` is the action mask and then the state, each where it applies."""
        layout, masks = self.policy.layout, rest[0] if self.takes_mask else None
        if self._place is not None:
            rows = layout.observations.public[0].pick({OWN: observation}).shape[0]
            observation = {OWN: observation, AGENT: torch.full((rows,), self._place)}
        if layout.observations.mask_leaf:
            masks = layout.mask_in(observation).flatten(1) != 0
        states = rest[-1] if self.policy.state_size else None
        inputs = self.policy.normalize(self._lay_out(observation))
        distribution, states = self.policy.act(inputs, masks, states)
        action = layout.actions.decode(
            layout.actions.to_commands(distribution.mode(), self.mapping)
        )
        return action if states is None else (action, states)

    def _lay_out(self, observation: Any) -> Observations:
        layout = self.policy.layout.observations
        rows = layout.public[0].pick(observation).shape[0]
        # Some runtimes have no float64, so it is used only where it has to be.
        needs_float64 = self.policy.observation_statistics.needs_float64.any()
        columns, dtype = [], torch.float64 if needs_float64 else torch.float32
        for leaf in layout.columns:
            if leaf in layout.critic_only:
                columns.append(torch.zeros(rows, leaf.size, dtype=dtype))
                continue
            value = leaf.pick(observation).reshape(rows, leaf.size)
            if leaf.start.any():
                value = value.long() - torch.from_numpy(leaf.start)
            columns.append(value.to(dtype))
        features = torch.cat(columns, 1) if columns else torch.zeros(rows, 0)
        images = [
            leaf.pick(observation) if leaf in layout.public else None for leaf in layout.images
        ]
        return Observations(features, tuple(images))

    def example(self) -> tuple[tuple[Any, ...], list[str]]:
        """A batch of inputs, and the name of each tensor in it."""
        layout = self.policy.layout.observations
        needed = [
            leaf for leaf in layout.leaves if leaf in layout.public or leaf is layout.mask_leaf
        ]
        values = [
            zeros((2, *leaf.shape), leaf.space.dtype, _CPU) if leaf in needed else None
            for leaf in layout.leaves
        ]
        rest = {}
        if self.takes_mask:
            rest["action_mask"] = torch.ones(
                2, self.policy.layout.actions.n_logits, dtype=torch.bool
            )
        if self.policy.state_size:
            rest["state"] = torch.zeros(2, self.policy.actor.state_size)
        observation, names = assemble(layout.space, iter(values)), [leaf.name for leaf in needed]
        if self._place is not None:
            observation = observation[OWN]
            names = [name.replace(f".{OWN}", "", 1) for name in names[:-1]]
        return (observation, *rest.values()), [*names, *rest]


def content_of(part: Part, suffix: str) -> bytes:
    policy = part.policy
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise missing_extra("Exporting to ONNX", "export")
    standalone = Standalone(part).eval()
    arguments, input_names = standalone.example()
    # Without a bound, PyTorch 2.7 cannot trace a slice.
    batch, shapes = torch.export.Dim("batch", max=2**31), torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        shapes[tensor] = {0: batch}
    with _quietly():
        try:
            sizes = shapes.dynamic_shapes(standalone, arguments)
            program = torch.export.export(standalone, arguments, dynamic_shapes=sizes, strict=False)
        except RuntimeError as error:
            raise PPOError(
                "torch.export cannot trace this policy. Your own network, memory or distribution "
                "must not branch on a tensor's values, as torch.distributions does without "
                f"validate_args=False. It said: {str(error).splitlines()[0]}"
            ) from error
        if suffix == ".pt2":
            # On a full disk, PyTorch's own writer would abort the process.
            torch.export.save(program, file := io.BytesIO())
            return file.getvalue()
        output_names = [leaf.name for leaf in policy.layout.actions.leaves]
        converted: Any = torch.onnx.export(
            program,
            input_names=input_names,
            output_names=output_names + ["next_state"] * bool(policy.state_size),
            dynamo=True,
            verbose=False,
        )
        return converted.model_proto.SerializeToString()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters report their own deprecations and absent packages, which no user can mend."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
