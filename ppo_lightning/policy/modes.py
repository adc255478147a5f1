"""Acting and updating must compute the same function, so both are done in evaluation mode."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ppo_lightning.torch_private import saved_buffers


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each part gets back the mode that it had."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


@contextlib.contextmanager
def updating(module: nn.Module) -> Iterator[None]:
    """The same function, with a backward pass: cuDNN has none for an RNN in evaluation mode."""
    rnns = [(part, part.dropout) for part in module.modules() if isinstance(part, nn.RNNBase)]
    with evaluating(module):
        for rnn, _ in rnns:
            rnn.training, rnn.dropout = True, 0.0
        try:
            yield
        finally:
            for rnn, dropout in rnns:
                rnn.training, rnn.dropout = False, dropout


def running_layers(module: nn.Module) -> list[nn.Module]:
    """Those that keep estimates, as spectral norm does, unless they are frozen or in `eval()`.

    BatchNorm's stay as they are: new ones would undo what the update has learned under the old.
    """
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
        return []
    parameters = list(module.parameters())
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        return []
    own = [module] if module.training and saved_buffers(module) else []
    return own + [layer for child in module.children() for layer in running_layers(child)]


@contextlib.contextmanager
def tracking(module: nn.Module, layers: list[nn.Module]) -> Iterator[None]:
    """A forward pass within it moves the statistics of `layers`."""
    with torch.no_grad(), evaluating(module):
        for layer in layers:
            layer.training = True
        yield
