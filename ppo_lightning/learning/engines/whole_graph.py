"""For a loss that needs more of autograd than the kernels' outputs, which are leaves, can give.

It may take derivatives of its own, or hook those of a hidden layer. The loss is never called twice.
The networks are run again under autograd instead, and the chain rule joins the two graphs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppo_lightning import torch_private
from ppo_lightning.learning.engines.autograd import inputs_of
from ppo_lightning.learning.objective import Minibatch
from ppo_lightning.learning.passes import Lesson
from ppo_lightning.policy.distributions import Distribution, Gaussians, Mixed
from ppo_lightning.policy.modes import updating
from ppo_lightning.policy.networks import LastHiddenLayer
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy


def outputs_by_autograd(policy: Policy, lesson: Lesson, k: int, minibatch: Minibatch) -> Outputs:
    with (
        (hidden := LastHiddenLayer()).watching(policy.actor),
        torch.enable_grad(),
        updating(policy),
    ):
        distribution, values = policy(*inputs_of(lesson, k, minibatch))
        return Outputs.of(distribution, minibatch.actions, values, hidden.latest)


class WholeGraph:
    """For one minibatch. `shown` holds the leaves that the loss has been given so far, by name."""

    def __init__(self, shown: Mapping[str, Tensor], outputs: Callable[[], Outputs]) -> None:
        self._shown, self._outputs = shown, outputs
        self._twins: dict[str, Tensor] = {}

    @property
    def is_joined(self) -> bool:
        return bool(self._twins)

    def _join(self) -> dict[Tensor, Tensor]:
        """Each leaf's twin in the networks' own graph, which takes over its hooks."""
        if not self._twins:
            outputs = self._outputs()
            self._twins = vars(outputs) | tensors_in(outputs.distribution)
        twins = {leaf: self._twins[name] for name, leaf in self._shown.items()}
        twins = {leaf: twin for leaf, twin in twins.items() if twin.requires_grad}
        for leaf, twin in twins.items():
            torch_private.move_hooks(leaf, twin)
        return twins

    def run_backward(
        self,
        ends: tuple[Tensor, ...],
        seeds: tuple[Tensor, ...],
        keep_graph: bool,
        create_graph: bool,
        inputs: tuple[Tensor, ...],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """In place of autograd's own: it goes on from each leaf through that leaf's twin."""
        leaves = tuple(self._shown.values())
        if any(map(torch_private.has_gradient_hooks, leaves)):
            self._join()
        found = torch_private.run_backward(ends, seeds, True, create_graph, leaves, True, False)
        if self._twins or any(seed is not None for seed in found):
            twins, keep_graph = self._join(), True
            for leaf, seed in zip(leaves, found, strict=True):
                if seed is not None and leaf in twins:
                    ends, seeds = (*ends, twins[leaf]), (*seeds, seed)
            inputs = tuple(twins.get(tensor, tensor) for tensor in inputs)
        return torch_private.run_backward(
            ends, seeds, keep_graph, create_graph, inputs, *args, **kwargs
        )


def tensors_in(distribution: Distribution) -> dict[str, Tensor]:
    """Those that it takes from the actor's outputs."""
    if isinstance(distribution, Mixed):
        return tensors_in(distribution.categoricals) | tensors_in(distribution.continuous)
    return {"mean" if isinstance(distribution, Gaussians) else "categories": distribution[0]}
