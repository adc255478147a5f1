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

# Below this many weights, and multiplications in a minibatch's forward pass, an accelerator spends
# longer on launching kernels than in them.
_SMALL_MLP_WEIGHTS, _SMALL_MINIBATCH_WORK = 500_000, 2**27


class EngineSelector:
    """Chooses whether PyTorch or compiled kernels compute each rollout and each update.

    This base class always chooses PyTorch, the `torch` engine. It is the core's interface to the
    kernels, the `fused` engine, which its subclass `FusedSelector` chooses wherever it can.
    """

    def __init__(
        self, policy: Policy, settings: Settings, adapter: TrainerAdapter, processes: ProcessGroup
    ) -> None:
        self._policy, self._settings = policy, settings
        self._adapter, self._processes = adapter, processes
        self._engine: Engine | None = None

    def obstacle(self, rollout: Rollout | None = None) -> str | None:
        """Return why this process cannot train with the compiled (fused) kernels, or None."""
        return "engine is 'torch'"

    def for_acting(self) -> Engine:
        """Return the backend, PyTorch or compiled kernels, that acts in the next rollout."""
        if self._engine is None:
            self._engine = TorchEngine(self._policy, self._settings, self._adapter, self._processes)
        return self._engine

    def for_updating(self, found: Sequence[str | None]) -> Engine:
        """Return the backend, PyTorch or compiled kernels, that computes the next update.

        `found` holds each process's reason why it cannot use the kernels, or None.
        """
        return self.for_acting()

    def check_update(self) -> None:
        """Raise if user code did something during the update that compiled kernels missed.

        An example is a change to the networks or to their optimisers.
        """

    def commit(self) -> None:
        """Store what a resumed run needs to make the same choice of PyTorch or compiled kernels."""


def engine_selector(
    policy: Policy,
    group: int,
    settings: Settings,
    state: RunState,
    adapter: TrainerAdapter,
    processes: ProcessGroup,
) -> EngineSelector:
    """Return the object that chooses between PyTorch and compiled kernels, by `settings.engine`.

    The kernels' code is imported only if they may be used.
    """
    if settings.engine == "torch":
        return EngineSelector(policy, settings, adapter, processes)
    from ppo_lightning.fused.selector import FusedSelector

    return FusedSelector(policy, group, settings, state, adapter, processes)


def is_faster_on_the_cpu(policy: Policy) -> bool:
    """Return whether the policy has no image input, and too little work to gain from a GPU."""
    weights, samples = sum(p.numel() for p in policy.parameters()), policy.settings.batch_size
    is_small = weights < _SMALL_MLP_WEIGHTS and weights * (samples or 1) < _SMALL_MINIBATCH_WORK
    return is_small and not policy.layout.observations.images
