"""What a user might bring, and for the peer, our small CNN."""

import torch
from torch import nn


def __getattr__(name):
    """Each contender imports only its own library, so that its memory is its own."""
    if name.startswith("Own"):
        return _subclasses()[name]
    if name == "GRID_CNN":
        return _grid_cnn()
    raise AttributeError(name)


def _subclasses():
    from ppo_lightning import PPOModule

    class OwnPolicyLoss(PPOModule):
        def policy_loss(self, log_ratio, advantage, clip_range):
            ratio = log_ratio.exp()
            clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
            return -torch.min(ratio * advantage, clipped * advantage).mean()

    class OwnLoss(PPOModule):
        def loss(self, minibatch, outputs):
            return super().loss(minibatch, outputs) | {"small": 1e-4 * outputs.values.abs().mean()}

    return {"OwnPolicyLoss": OwnPolicyLoss, "OwnLoss": OwnLoss}


class Mlp(nn.Module):
    """The peer's 64x64 tanh layers. The library adds the last."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 64), nn.Linear(64, 64)

    def forward(self, observations):
        return self.second(self.first(observations).tanh()).tanh()


def _grid_cnn():
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class GridCnn(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 128)
            height, width, channels = space.shape
            self.layers = nn.Sequential(
                *(nn.Conv2d(channels, 16, 3, padding=1), nn.GroupNorm(1, 16), nn.ReLU()),
                *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Flatten()),
                *(nn.Linear(32 * height * width, 128), nn.ReLU()),
            )

        def forward(self, grids):
            return self.layers(grids.permute(0, 3, 1, 2))

    return {"features_extractor_class": GridCnn}
