"""Chooses the engine that does a learner's arithmetic."""

from collections.abc import Sequence

from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.engine import Engine
from ppo_lightning.update.torch_engine import TorchEngine

# Below this many weights, an accelerator spends longer on launching kernels than in them.
_SMALL_MLP_WEIGHTS = 500_000


class EngineSelector:
    """Chooses the engine for each rollout and each update. This base class always chooses `torch`.

    It is the core's interface to the fused engine. Its subclass `FusedSelector` chooses that engine
    wherever it can be used.
    """

    def __init__(
        self, policy: Policy, settings: Settings, adapter: TrainerAdapter, processes: ProcessGroup
    ) -> None:
        self._policy, self._settings = policy, settings
        self._adapter, self._processes = adapter, processes
        self._engine: Engine | None = None

    def obstacle(self, rollout: Rollout | None = None) -> str | None:
        """Return why this process cannot use the fused engine, or None if it can."""
        return "engine is 'torch'"

    def for_acting(self) -> Engine:
        """Return the engine that collects the next rollout."""
        if self._engine is None:
            self._engine = TorchEngine(self._policy, self._settings, self._adapter, self._processes)
        return self._engine

    def for_updating(self, found: Sequence[str | None]) -> Engine:
        """Return the engine for an update, given the obstacle that each process has `found`."""
        return self.for_acting()

    def check_update(self) -> None:
        """Raise if the user's code has done something in an update that its engine missed."""

    def commit(self) -> None:
        """Store whatever a resumed run needs in order to choose the same engine."""


def engine_selector(
    policy: Policy,
    group: int,
    settings: Settings,
    state: RunState,
    adapter: TrainerAdapter,
    processes: ProcessGroup,
) -> EngineSelector:
    """Return the selector that `settings.engine` asks for, and import the fused one only then."""
    if settings.engine == "torch":
        return EngineSelector(policy, settings, adapter, processes)
    from ppo_lightning.fused.selector import FusedSelector

    return FusedSelector(policy, group, settings, state, adapter, processes)


def is_small_mlp(policy: Policy) -> bool:
    """Return whether the policy has no image input and is too small to gain from a GPU."""
    weights = sum(parameter.numel() for parameter in policy.parameters())
    return weights < _SMALL_MLP_WEIGHTS and not policy.layout.observations.images
