"""An output layer that keeps a policy's actions after the action space's bounds have widened."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ppo_lightning.envs.spaces.actions import UNBOUNDED
from ppo_lightning.policy.policy import Policy


class ActionSaturation(nn.Module):
    """An output layer that keeps clipping the actor's means at an earlier action space's bounds.

    It replaces the actor's last layer, and computes clip(earlier(x), low, high) + beyond(x). A
    trained mean often lies far past a bound, and relies on the clip there. This keeps that clip,
    while `beyond`, which starts at 0, learns to use the wider range. The limits are the biases of
    frozen layers, and the clip is written with ReLUs, so that every engine and export can run it.
    """

    def __init__(self, earlier: Any) -> None:
        super().__init__()
        self.earlier = earlier
        like = earlier if isinstance(earlier, nn.Linear) else earlier.beyond
        self.low = _constant(like, -UNBOUNDED).requires_grad_(False)
        self.high = _constant(like, UNBOUNDED).requires_grad_(False)
        self.beyond = _constant(like, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        y = self.earlier(x)
        clipped = y - functional.relu(y - self.high(x)) + functional.relu(self.low(x) - y)
        return clipped + self.beyond(x)


def _constant(like: nn.Linear, value: float) -> nn.Linear:
    """Return a linear layer shaped as `like`, initialised to output `value` for any input."""
    layer: Any = nn.utils.skip_init(nn.Linear, like.in_features, like.out_features)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, value)
    return layer.to(like.weight)


def match_saturations(policy: Policy, names: Iterable[str], prefix: str = "") -> None:
    """Add or remove the actor's `ActionSaturation` layers, so that a state dict can be loaded.

    `names` are the state dict's keys. An actor that the user supplied is left unchanged.
    """
    if policy.settings.network.actor is not None:
        return
    body: Any = policy.actor.body
    last = f"{prefix}actor.body.{len(body) - 1}."
    wanted = sum(name.startswith(last) and name.endswith(".beyond.bias") for name in names)
    present = sum(isinstance(layer, ActionSaturation) for layer in body.modules())
    for _ in range(wanted - present):
        body[-1] = ActionSaturation(body[-1])
    for _ in range(present - wanted):
        body[-1] = body[-1].earlier
