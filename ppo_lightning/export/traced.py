"""Writes a policy as an ONNX or a .pt2 file, by tracing it with `torch.export`."""

import contextlib
import copy
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.envs.spaces.arrays import as_tensor
from ppo_lightning.envs.spaces.layout import AGENT, OWN
from ppo_lightning.envs.spaces.leaves import assemble
from ppo_lightning.envs.spaces.observations import Observations
from ppo_lightning.errors import PPOError, missing_extra
from ppo_lightning.export import traced_flag, traced_sets
from ppo_lightning.export.origin import Origin
from ppo_lightning.policy.agents import AgentPolicy
from ppo_lightning.policy.distributions import FORBIDDEN
from ppo_lightning.policy.familiarity import familiar_ranges
from ppo_lightning.torch_private import tree_leaves


class StandalonePolicy(nn.Module):
    """A CPU copy of a policy that maps a batch of raw observations to deterministic actions.

    It does what `predict` does, using only operations that `torch.export` can trace.
    """

    mapping: Tensor

    def __init__(self, agent_policy: AgentPolicy, probabilities: bool, unfamiliar: bool) -> None:
        super().__init__()
        (policy, self._place, _), self._gives_probabilities = agent_policy, probabilities
        self.policy = copy.deepcopy(policy).to("cpu", torch.float32).requires_grad_(False)
        layout = policy.layout
        if layout.pointers and policy.head.has_custom_distribution:
            raise PPOError(
                "A policy with sets.choose_from and network.distribution cannot be exported."
            )
        self.register_buffer(
            "mapping",
            torch.from_numpy(layout.mapping_for_any_set_size.astype(layout.actions.dtype)),
        )
        self.takes_mask = bool(policy.trained_with_masks) and not layout.observations.mask_leaf
        self._familiar = familiar_ranges(self.policy) if unfamiliar else []
        self.output_names = (
            [leaf.name for leaf in layout.actions.leaves]
            + ["next_state"] * bool(policy.state_size)
            + ["probabilities"] * probabilities
            + ["unfamiliar"] * unfamiliar
        )

    def forward(self, observation: Any, *rest: Tensor) -> Any:
        """Return the action, and then any next state, probabilities and flag for unfamiliar rows.

        `rest` is the action mask and then the recurrent state, each where it applies.
        """
        policy, layout, masks = (
            self.policy,
            self.policy.layout,
            rest[0] if self.takes_mask else None,
        )
        rows = tree_leaves(observation)[0].shape[0]
        if self._place is not None:
            observation = {OWN: observation, AGENT: torch.full((rows,), self._place)}
        if layout.observations.mask_leaf:
            masks = layout.mask_in(observation).flatten(1) != 0
        states, inputs = rest[-1] if policy.state_size else None, self._lay_out(observation, rows)
        if layout.pointers:
            outputs, states = policy.queries(inputs, states)
            logits, means = traced_sets.pointed_logits(policy, outputs, inputs, observation)
            if masks is not None:
                parts = masks.split([one.shape[1] for one in logits], 1) if logits[1:] else [masks]
                logits = [torch.where(*pair, FORBIDDEN) for pair in zip(parts, logits, strict=True)]
            mode = torch.cat([*(one.argmax(1, True).float() for one in logits), means], 1)
            probabilities = [torch.cat([one.softmax(1) for one in logits], 1)]
        else:
            distribution, states = policy.act(inputs, masks, states)
            mode, probabilities = distribution.mode(), []
            if self._gives_probabilities:
                probabilities.append(policy.head.probabilities(distribution))
        action = layout.actions.decode(layout.actions.to_env_actions(mode, self.mapping))
        more = [states] * (states is not None) + probabilities * self._gives_probabilities
        if self._familiar:
            more.append(traced_flag.unfamiliar_rows(policy, observation, self._familiar))
        return (action, *more) if more else action

    def _lay_out(self, observation: Any, rows: int) -> Observations:
        """Convert a batch of raw observations into the network's inputs.

        These are a flat feature vector, the images, and the sets (variable-length observations).
        The features and the sets are normalised.
        """
        layout = self.policy.layout.observations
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
        is_flagged = bool(self._familiar)
        features = layout.with_valid_categories(features) if is_flagged else features
        images = [
            leaf.pick(observation) if leaf in layout.public else None for leaf in layout.images
        ]
        sets = [
            traced_sets.elements_of(self.policy, k, observation, is_flagged)
            if one.leaf in layout.public
            else None
            for k, one in enumerate(layout.sets)
        ]
        features = self.policy.observation_statistics(features) if columns else features
        return Observations(features, tuple(images), tuple(sets))

    def example(self) -> tuple[tuple[Any, ...], list[str], list[Tensor]]:
        """Return dummy inputs for `torch.export`, their names, and those that vary in length.

        The last are the tensors whose second dimension is dynamic, as for a `Sequence` observation.
        """
        layout = self.policy.layout.observations
        values, names, varying = list[Any](), list[str](), list[Tensor]()
        for leaf in layout.leaves:
            is_needed = leaf in layout.public or leaf is layout.mask_leaf
            if is_needed and leaf in layout.set_of:
                value, own = traced_sets.example_of([s for s in layout.sets if s.leaf is leaf])
                names, varying = names + own, varying + tree_leaves(value)
            elif is_needed:
                value = as_tensor(np.zeros((2, *leaf.shape), leaf.space.dtype), None)
                if leaf is layout.mask_leaf and self.policy.layout.pointers:
                    varying.append(value := value.new_ones(2, self._mask_size))
                names.append(leaf.name)
            values.append(value if is_needed else None)
        rest = {}
        if self.takes_mask:
            rest["action_mask"] = torch.ones(2, self._mask_size, dtype=torch.bool)
            varying += [rest["action_mask"]] * bool(self.policy.layout.pointers)
        if self.policy.state_size:
            rest["state"] = torch.zeros(2, self.policy.actor.state_size)
        observation = assemble(layout.space, iter(values))
        if self._place is not None:
            observation = observation[OWN]
            names = [name.replace(f".{OWN}", "", 1) for name in names[:-1]]
        return (observation, *rest.values()), [*names, *rest], varying

    @property
    def _mask_size(self) -> int:
        """The number of entries in each action mask of the example inputs."""
        pointers, n_logits = self.policy.layout.pointers, self.policy.layout.actions.n_logits
        return n_logits + sum(traced_sets.EXAMPLE_SIZE - one.leaf.space.n for one in pointers)


def content_of(
    standalone: StandalonePolicy, suffix: str, origin: Origin
) -> tuple[bytes, torch.export.ExportedProgram, list[str]]:
    """Return the bytes of an .onnx or .pt2 file, the traced program and its inputs' names."""
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise missing_extra("Exporting to ONNX", "export")
    arguments, input_names, varying = standalone.eval().example()
    if quoted := [name for name in input_names if {'"', "'"} & set(name)]:
        raise PPOError(
            "PyTorch writes an observation's keys into code, and would misread the quote in "
            f"{quoted[0]}. Rename the key, or export to .py or .c."
        )
    # Without a bound, PyTorch 2.7 cannot trace a slice.
    batch, shapes = torch.export.Dim("batch", max=2**31), torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        varies = any(tensor is one for one in varying)
        shapes[tensor] = {0: batch} | ({1: torch.export.Dim.DYNAMIC} if varies else {})
    with quietly():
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
            extra_files = {"origin.json": json.dumps(origin)}
            torch.export.save(program, file := io.BytesIO(), extra_files=extra_files)
            return file.getvalue(), program, input_names
        converted: Any = torch.onnx.export(
            program,
            input_names=input_names,
            output_names=standalone.output_names,
            dynamo=True,
            verbose=False,
        )
        converted.model.metadata_props.update({key: str(one) for key, one in origin.items()})
        return converted.model_proto.SerializeToString(), program, input_names


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence warnings and logs while PyTorch's exporters run.

    They report their own deprecations and missing packages, which no user can fix.
    """
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
