"""Clips gradients by their norm, with less overhead than PyTorch's function.

On a small network, PyTorch's general version spends several times as long on sorting tensors by
device and dtype as on the arithmetic. A policy's parameters share both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ppo_lightning import torch_private


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> None:
    """Scale the gradients in place, so that their joint norm is at most `max_norm`.

    As in `torch.nn.utils.clip_grad_norm_`, g *= min(1, max_norm / (|g| + 1e-6)).
    """
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if not gradients:
        return
    norm = torch.linalg.vector_norm(torch.stack(list(torch_private.norms(gradients))))
    if not norm.is_cpu:
        torch_private.scale_in_place(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
    # On the CPU, `item()` has no device to wait for.
    elif (scale := max_norm / (norm.item() + 1e-6)) < 1:
        torch_private.scale_in_place(gradients, torch.scalar_tensor(scale, dtype=norm.dtype))
