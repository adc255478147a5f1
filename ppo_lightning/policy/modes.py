"""Context managers that set the train or eval mode of a network's layers.

Acting and updating must compute the same function, so both run in evaluation mode.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ppo_lightning.torch_private import saved_buffers


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode for the block, and then restore each submodule's own mode."""
    training = [part for part in module.modules() if part.training]
    _set_training(training, False)
    try:
        yield
    finally:
        _set_training(training, True)


def _set_training(modules: list[nn.Module], mode: bool) -> None:
    """Set each module's own `training` flag, and not those of its children."""
    for module in modules:
        if type(module).__setattr__ is nn.Module.__setattr__:
            # That method would take ten times as long to find that a flag is no parameter.
            object.__setattr__(module, "training", mode)
        else:
            module.training = mode


@contextlib.contextmanager
def updating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode for the block, in a way that allows a backward pass.

    cuDNN has no backward pass for an RNN in evaluation mode. So RNNs are put in training mode with
    their dropout off, which computes the same function.
    """
    rnns = [(part, part.dropout) for part in module.modules() if isinstance(part, nn.RNNBase)]
    with evaluating(module):
        for rnn, _ in rnns:
            rnn.training, rnn.dropout = True, 0.0
        try:
            yield
        finally:
            for rnn, dropout in rnns:
                rnn.training, rnn.dropout = False, dropout


def layers_with_running_estimates(module: nn.Module) -> list[nn.Module]:
    """Return a module's layers that keep running estimates in buffers, as spectral norm does.

    Layers that are frozen or in `eval()` are left out. So is BatchNorm: new statistics would undo
    what the update has learned under the old ones.
    """
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
        return []
    parameters = list(module.parameters())
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        return []
    own = [module] if module.training and saved_buffers(module) else []
    return own + [
        layer for child in module.children() for layer in layers_with_running_estimates(child)
    ]


@contextlib.contextmanager
def tracking(module: nn.Module, layers: list[nn.Module]) -> Iterator[None]:
    """Put only `layers` in training mode, so that a forward pass updates their running estimates.

    The rest of `module` is in evaluation mode for the block, and gradients are off.
    """
    with torch.no_grad(), evaluating(module):
        for layer in layers:
            layer.training = True
        yield
