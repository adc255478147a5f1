"""The default CNNs for image observations: the Nature CNN, and a smaller one for small grids."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ppo_lightning.envs.spaces.images import is_camera
from ppo_lightning.envs.spaces.leaves import SpaceLeaf
from ppo_lightning.settings.options import NetworkOptions

# The shortest side that the Nature CNN can take: it shrinks a shorter one to nothing.
_NATURE_SIDE = 36
# From this side on, a grid's convolutions have a stride of 2.
_STRIDED_SIDE = 12
# A shallow CNN's convolution gives about this many numbers, so a smaller board gets more filters.
_SHALLOW_OUTPUTS = 1024
_NUMBERS_PER_PIECE = 2**20


def _geometry(leaf: SpaceLeaf) -> tuple[tuple[int, ...], bool, tuple[int, ...]]:
    """Return an image's 4-D shape, whether its channels come first, and its (height, width).

    The 4-D shape starts with the stacked frames. Missing leading axes get a size of 1.
    """
    shape = (1,) * (4 - len(leaf.shape)) + leaf.shape
    return shape, leaf.channels_first, shape[2:] if leaf.channels_first else shape[1:3]


class PixelScaling(nn.Module):
    """Converts images from the environment's layout to floats of [batch, channels, height, width].

    The leaf says which axis holds the channels. Stacked frames become channels too. Values are
    divided by the space's upper bound, or with `by_root` by its square root. A camera's values,
    which have no such bound, are left as they are.
    """

    scale: Tensor

    def __init__(self, leaf: SpaceLeaf, by_root: bool = False) -> None:
        super().__init__()
        self.shape, self.channels_first, (self.height, self.width) = _geometry(leaf)
        self.channels = leaf.size // (self.height * self.width)
        scale = torch.tensor(1.0 if is_camera(leaf) else 1 / (float(np.max(leaf.space.high)) or 1))
        self.register_buffer("scale", scale.sqrt() if by_root else scale, persistent=False)

    def places(self) -> np.ndarray:
        """Return each output value's index in the flattened input, as [channels, height, width]."""
        places = np.arange(math.prod(self.shape)).reshape(self.shape)
        planes = places if self.channels_first else places.transpose(0, 3, 1, 2)
        return planes.reshape(self.channels, self.height, self.width)

    def forward(self, images: Tensor) -> Tensor:
        # Channels-last convolutions are faster, and bytes are the cheapest to rearrange.
        # Joining planes takes half the time of a permuted copy.
        if self.channels_first:
            planes = images.reshape(-1, self.channels, self.height, self.width, 1).unbind(1)
        else:
            planes = images.reshape(-1, *self.shape).unbind(1)
        images = torch.cat(planes, 3)
        return (images.to(self.scale.dtype) * self.scale).permute(0, 3, 1, 2)


class ConvolutionStack(nn.Sequential):
    """The pixel scaling and convolutional layers of a CNN, run in small chunks on the CPU.

    Each chunk holds only a few images, so that the RAM of one chunk is reused for the next.
    """

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_cpu or torch.compiler.is_compiling():
            return super().forward(images)
        pieces = images.split(max(_NUMBERS_PER_PIECE // math.prod(images.shape[1:]), 1))
        return torch.cat([self._forward_piece(piece) for piece in pieces])

    def _forward_piece(self, images: Tensor) -> Tensor:
        """Run the layers on one chunk of images, with gradient checkpointing of the first two."""
        if not torch.is_grad_enabled():
            return super().forward(images)
        # Save the bytes for the backward pass, not their floats. Only the scaling is recomputed.
        pixels, first, *rest = self
        features = checkpoint(
            lambda: first(pixels(images)), use_reentrant=False, preserve_rng_state=False
        )
        for layer in rest:
            features = layer(features)
        return features


def is_grid(leaf: SpaceLeaf) -> bool:
    """Return whether an image is too small for the Nature CNN, and so gets the small CNN."""
    return min(_geometry(leaf)[2]) < _NATURE_SIDE


def is_board(leaf: SpaceLeaf) -> bool:
    """Return whether an image is as small as a game board, with a side under 12 cells."""
    return min(_geometry(leaf)[2]) < _STRIDED_SIDE


def cnn(leaf: SpaceLeaf, network: NetworkOptions) -> tuple[nn.Sequential, int]:
    """Build the default CNN for an image, and return it with the number of its output features."""
    # A grid may hold small codes under a bound of 255. Divided by that, they would be drowned by
    # the first biases, so they are divided by its square root, and a GroupNorm follows.
    pixels = PixelScaling(leaf, by_root=is_grid(leaf))
    sides = np.array([pixels.height, pixels.width])
    # Each convolution is planned as its filters, kernel size, stride and padding.
    if is_shallow := network.shallow_cnn and is_board(leaf):
        kernel = min(math.ceil(sides.min() / 2), 3)
        places = math.prod(sides - kernel + 1)
        plan = [(16 * max(round(_SHALLOW_OUTPUTS / places / 16), 1), kernel, 1, 0)]
    elif is_grid(leaf):
        stride = 1 if is_board(leaf) else 2
        plan = [(16, 3, stride, 1), (32, 3, stride, 1)]
    else:
        plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
    layers: list[nn.Module] = []
    channels = pixels.channels
    for width, kernel, stride, padding in plan:
        layers += [nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU(inplace=True)]
        channels, sides = width, (sides + 2 * padding - kernel) // stride + 1
    if is_grid(leaf) or is_camera(leaf):
        # This also makes the network indifferent to a camera's units, which nothing declares.
        layers.insert(1, nn.GroupNorm(1, plan[0][0]))
    features = network.image_features or (128 if is_grid(leaf) else 512)
    head: list[nn.Module] = [nn.Linear(channels * math.prod(sides), features)]
    if is_shallow:
        # It lets a layer with this many inputs bear a larger learning rate.
        head.append(nn.LayerNorm(features))
    convolutions = ConvolutionStack(pixels, *layers, nn.Flatten())
    return nn.Sequential(convolutions, *head, nn.ReLU()), features
