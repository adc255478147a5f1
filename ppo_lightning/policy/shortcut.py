"""Decides at each prediction whether NumPy can stand in for a policy's PyTorch networks."""

import contextlib
import threading
from typing import TYPE_CHECKING, Any

from ppo_lightning.torch_private import is_autocasting

if TYPE_CHECKING:
    from ppo_lightning.fused.numpy_networks import NumpyNetwork
    from ppo_lightning.policy.policy import Policy

# A trace takes about as long as this many predictions in PyTorch. So that networks which keep
# changing are not slowed by it, each prediction earns one credit, and a trace spends this many.
_TRACE_COST = 100
_MOST_CREDIT = 8 * _TRACE_COST
_TRACING = threading.Lock()


class NumpyShortcut:
    """Keeps the NumPy form of a policy's actor, or of its critic, and renews it after a change."""

    def __init__(self, of_critic: bool) -> None:
        self._of_critic, self._credit = of_critic, _MOST_CREDIT
        self._policy: Policy | None = None
        self._network: NumpyNetwork | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle as an empty shortcut, since a copy of the weights needs its own views."""
        return type(self), (self._of_critic,)

    def network_for(self, policy: "Policy") -> "NumpyNetwork | None":
        """Return a network that computes what `policy` now does, or None if PyTorch has to."""
        layout = policy.layout.observations
        # Images and sets are left to PyTorch, since their time goes into the operations themselves.
        if layout.images or layout.sets or is_autocasting():
            return None
        self._credit += 1
        network = self._network
        if network is None or policy is not self._policy or not network.holds():
            with _TRACING:
                network = self._renewed(policy)
        return None if network is None or network.obstacle else network

    def _renewed(self, policy: "Policy") -> "NumpyNetwork | None":
        """Trace the networks if that is possible and worth its time, and return the result."""
        if self._network and policy is self._policy and self._network.holds():
            # Another thread has just traced them.
            return self._network
        self._network, self._credit = None, min(self._credit, _MOST_CREDIT)
        if self._credit < _TRACE_COST or policy.device.type != "cpu":
            return None
        self._credit -= _TRACE_COST
        # Whatever fails here, such as the import of Numba or the reading of a lazy layer's weights,
        # PyTorch may still run the networks, and otherwise says why not.
        with contextlib.suppress(Exception):
            from ppo_lightning.fused.numpy_networks import NumpyNetwork

            self._policy, self._network = policy, NumpyNetwork(policy, self._of_critic)
        return self._network
