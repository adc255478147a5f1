"""Chooses between the fused and the `torch` engine, anew before each rollout and each update."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppo_lightning.errors import PPOError
from ppo_lightning.fused.obstacles import has_own_loss, obstacle_in_numba, obstacles, runs_own_code
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.processes import ProcessGroup
from ppo_lightning.rollout.rollout import Rollout
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings
from ppo_lightning.update.adapter import TrainerAdapter
from ppo_lightning.update.engine import Engine
from ppo_lightning.update.engine_selector import EngineSelector, is_faster_on_the_cpu
from ppo_lightning.update.torch_engine import TorchEngine

if TYPE_CHECKING:
    from ppo_lightning.fused.graph.purity import TraceGuard
    from ppo_lightning.fused.graph.tracing import TracedGraph

_STATE_KEY = "fused"


class FusedSelector(EngineSelector):
    """Picks the fused engine (compiled CPU kernels) where it can run, and PyTorch otherwise.

    The fused engine is used only while it bypasses none of the user's code. With `engine="fused"`,
    anything that rules it out raises an error instead.
    """

    def __init__(
        self,
        policy: Policy,
        group: int,
        settings: Settings,
        state: RunState,
        adapter: TrainerAdapter,
        processes: ProcessGroup,
    ) -> None:
        super().__init__(policy, settings, adapter, processes)
        self._group, self._state = group, state
        self._remote_obstacle: str | None = None
        self._graph: TracedGraph | None = None
        self._guard: TraceGuard | None = None
        self._untraceable: str | None = None
        self._served_graph: TracedGraph | None = None
        self._checked_graph: TracedGraph | None = None
        # Only running the loss shows whether it takes derivatives, so a checkpoint remembers it.
        stored = state.features.get(_STATE_KEY, {}).get("groups_with_derivatives", ())
        self.loss_takes_derivatives = settings.engine == "auto" and group in stored

    def obstacle(self, rollout: Rollout | None = None) -> str | None:
        """Return why the fused engine cannot be used, or None if it can.

        Given the rollout that is about to be learned from, this also checks a new trace against
        PyTorch on its observations.
        """
        found = next(obstacles(self._policy, self._settings, self._adapter), None)
        if not found and self.loss_takes_derivatives and has_own_loss(self._adapter):
            found = "the loss takes or hooks derivatives"
        found = found or obstacle_in_numba() or self._obstacle_in_networks()
        if found or rollout is None or self._graph is self._checked_graph:
            return found
        from ppo_lightning.fused.trace_check import find_mismatch

        assert self._graph is not None
        self._checked_graph = self._graph
        self._untraceable = find_mismatch(self._policy, self._graph, rollout)
        return self._untraceable

    def _obstacle_in_networks(self) -> str | None:
        """Return why the kernels cannot run the networks, or None if they can.

        The networks are traced again whenever they have changed.
        """
        # Imported here, so that runs on the torch engine spend no time or memory on Numba.
        from ppo_lightning.fused.graph import tracing

        policy, adapter = self._policy, self._adapter
        try:
            tracing.require_plain(policy)
        except tracing.UntraceableError as error:
            return str(error)
        if self._guard is None or not self._guard.holds():
            self._guard, self._graph = tracing.TraceGuard(policy), None
            try:
                self._graph, self._untraceable = tracing.trace(policy, self._guard), None
            except tracing.UntraceableError as error:
                self._untraceable = str(error)
        if self._guard.reads_settings and runs_own_code(adapter):
            return "the networks read an attribute that your methods could change within an update"
        return self._untraceable

    def for_acting(self) -> Engine:
        # Acting bypasses no loss and no optimiser, so their checks can wait for the update.
        is_fused = self._served_graph is not None and not self._obstacle_in_networks()
        if self._engine and is_fused and self._graph is self._served_graph:
            return self._engine
        return self._serve(self.obstacle() or self._remote_obstacle)

    def for_updating(self, found: Sequence[str | None]) -> Engine:
        """Return the engine that runs the next PPO update, which is the same in all processes.

        `found` has each process's reason why it cannot use the fused engine, or None. A reason in
        one process applies to all.
        """
        obstacle = next(filter(None, found), None)
        self._remote_obstacle = None if found[self._processes.rank] else obstacle
        return self._serve(obstacle)

    def check_update(self) -> None:
        if runs_own_code(self._adapter):
            self._require_unchanged()
            self._notice_derivatives()

    def commit(self) -> None:
        """Record in the run's state if the user's loss differentiates through the networks itself.

        Such a loss needs autograd, so a resumed run then starts on the `torch` engine.
        """
        if self.loss_takes_derivatives:
            stored = self._state.features.setdefault(_STATE_KEY, {})
            groups = {*stored.get("groups_with_derivatives", ()), self._group}
            stored["groups_with_derivatives"] = sorted(groups)

    def _require_unchanged(self) -> None:
        """Raise if the networks or their optimisers were changed during a fused update.

        In the middle of an update, it is too late to change engines.
        """
        if isinstance(self._engine, TorchEngine):
            return
        if (cause := self.obstacle()) or self._graph is not self._served_graph:
            raise PPOError(
                "The networks or their optimisers were changed in the middle of a fused update"
                + (f" ({cause})" if cause else "")
                + ". Make the change in a hook such as on_train_batch_start, or set engine='torch'."
            )

    def _notice_derivatives(self) -> None:
        """After an update, switch to the `torch` engine if a custom loss needed autograd.

        It does if, in any process, it took or hooked derivatives through the networks itself.
        """
        if self._engine is None or self._served_graph is None or not has_own_loss(self._adapter):
            return
        if any(self._processes.exchange(self._engine.loss_needs_autograd)):
            self.loss_takes_derivatives = True
            self._serve(self.obstacle())

    def _serve(self, obstacle: str | None) -> Engine:
        """Return the fused engine, or the `torch` engine if `obstacle` gives a reason against it.

        The current engine is reused where possible. With `engine="auto"`, the first choice and each
        switch are logged. With `engine="fused"`, an obstacle raises an error.
        """
        if obstacle and self._settings.engine == "fused":
            raise PPOError(
                f"engine 'fused' cannot serve this run, because {obstacle}. Use 'auto' or 'torch'."
            )
        graph, parts = (
            None if obstacle else self._graph,
            (self._policy, self._settings, self._adapter),
        )
        if self._engine is not None and graph is self._served_graph:
            return self._engine
        is_news = self._engine is None or (graph is None) != (self._served_graph is None)
        if is_news and self._settings.engine == "auto":
            self._adapter.say(_explain(self._policy, obstacle))
        if graph is None:
            self._engine = TorchEngine(*parts, self._processes)
        else:
            from ppo_lightning.fused.engine import FusedEngine

            self._engine = FusedEngine(*parts, self._processes, graph)
        self._served_graph = graph
        return self._engine


def _explain(policy: Policy, obstacle: str | None) -> str:
    """Return the log line that says which engine was chosen, and why."""
    if obstacle is None:
        return "Engine: fused, because the kernels know the networks, on the CPU and in float32."
    advice = policy.device.type != "cpu" and is_faster_on_the_cpu(policy)
    return f"Engine: torch, because {obstacle}." + advice * (
        ' A policy this small usually trains faster with accelerator="cpu".'
    )
