"""Which engine serves a run. It is asked anew before each rollout and before each update."""

import functools
from collections.abc import Sequence

from ppo_lightning.errors import PPOError
from ppo_lightning.learning.engines.autograd import TorchEngine
from ppo_lightning.learning.engines.base import Engine
from ppo_lightning.learning.engines.obstacles import in_networks, obstacles, suits_kernels_around
from ppo_lightning.learning.host import Host
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.settings.options import Settings

# Below this many weights, an accelerator spends longer on launching kernels than in them.
_SMALL_MLP_WEIGHTS = 500_000


class EngineChoice:
    """The fused engine serves only while it bypasses nothing of the user's."""

    def __init__(self, policy: Policy, host: Host, processes: Processes) -> None:
        self._policy, self._host, self._processes = policy, host, processes
        self._engine: Engine | None = None
        self._elsewhere: str | None = None
        # After a fused update of several processes, only rank 0 has the optimisers' state.
        self._rank_0_is_ahead = False

    def obstacle(self, settings: Settings) -> str | None:
        if settings.engine == "torch":
            return "engine is 'torch'"
        found = next(obstacles(self._policy, settings, self._host, self._processes.count), None)
        return found or _obstacle_in_numba()

    def for_acting(self, settings: Settings) -> Engine:
        engine = self._engine
        # Acting bypasses no loss and no optimiser, so those can wait for the update.
        if (
            engine is not None
            and not isinstance(engine, TorchEngine)
            and not any(in_networks(self._policy, settings))
            and engine.is_current()
        ):
            return engine
        return self._serve(settings, self.obstacle(settings) or self._elsewhere)

    def for_updating(self, settings: Settings, found: Sequence[str | None]) -> Engine:
        """Every process takes the same, given the obstacle that each has `found`."""
        obstacle = next(filter(None, found), None)
        self._elsewhere = None if found[self._processes.rank] else obstacle
        engine = self._serve(settings, obstacle)
        if obstacle and self._rank_0_is_ahead:
            for optimizer in self._host.optimizers:
                state = self._processes.broadcast(optimizer.state_dict())
                if self._processes.rank > 0:
                    optimizer.load_state_dict(state)
        self._rank_0_is_ahead = not obstacle and self._processes.count > 1
        return engine

    def require_unchanged(self, settings: Settings) -> None:
        """In the middle of an update, it is too late to change engines."""
        if self._engine is None or isinstance(self._engine, TorchEngine):
            return
        if cause := self.obstacle(settings) or not self._engine.is_current():
            raise PPOError(
                "The networks or their optimisers were changed in the middle of a fused update"
                + (f" ({cause})" if isinstance(cause, str) else "")
                + ". Make the change in a hook such as on_train_batch_start, or set engine='torch'."
            )

    def _serve(self, settings: Settings, obstacle: str | None) -> Engine:
        if obstacle and settings.engine == "fused":
            raise PPOError(
                f"engine 'fused' cannot serve this run, because {obstacle}. Use 'auto' or 'torch'."
            )
        engine = self._engine
        if engine is not None and isinstance(engine, TorchEngine) == bool(obstacle):
            if engine.is_current():
                return engine
        elif settings.engine == "auto":
            self._host.say(_explain(self._policy, obstacle))
        self.close()
        kind: type[Engine] = TorchEngine
        # Imported here, so that the other runs pay neither the time nor the memory for Numba.
        if not obstacle:
            from ppo_lightning.learning.engines.fused.engine import FusedEngine

            kind = FusedEngine
        elif (
            suits_kernels_around(self._policy, settings, self._processes.count)
            and not _obstacle_in_numba()
        ):
            from ppo_lightning.learning.engines.fused.around import AroundNetworks

            kind = AroundNetworks
        self._engine = kind(self._policy, settings, self._host, self._processes)
        return self._engine

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()


@functools.cache
def _obstacle_in_numba() -> str | None:
    try:
        from ppo_lightning.learning.engines.fused import numba_private

        numba_private.require_known_names()
    except (ImportError, AttributeError) as error:
        return f"the kernels need Numba 0.61 to 0.68, with a NumPy that it supports ({error})"
    return "NUMBA_DISABLE_JIT is set" if numba_private.compiling_is_off() else None


def is_small_mlp(policy: Policy) -> bool:
    weights = sum(parameter.numel() for parameter in policy.parameters())
    return weights < _SMALL_MLP_WEIGHTS and not policy.layout.observations.images


def _explain(policy: Policy, obstacle: str | None) -> str:
    if obstacle is None:
        return "Engine: fused, because the networks are built in, on the CPU and in float32."
    advice = policy.device.type != "cpu" and is_small_mlp(policy)
    return f"Engine: torch, because {obstacle}." + advice * (
        ' A policy this small usually trains faster with accelerator="cpu".'
    )
