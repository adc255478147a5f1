"""What the callbacks of one fit share."""

from dataclasses import dataclass, field
from typing import Protocol

from ppo_lightning.files.checkpoint.run import Run
from ppo_lightning.learning.objective import Objective
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.rollout.processes import Processes
from ppo_lightning.rollout.state import RunState
from ppo_lightning.settings.options import Settings


class Fitted(Objective, Protocol):
    """What they use of `PPOModule`, beyond its being a `LightningModule`."""

    @property
    def settings(self) -> Settings: ...

    @property
    def group_policies(self) -> dict[str, Policy]: ...

    def evaluate(self) -> Evaluation: ...


@dataclass
class Status:
    module: Fitted
    run: Run
    processes: Processes = field(default_factory=Processes)
    # The environment steps of the rollout that has been collected, and is not yet counted in.
    incoming_steps: int = 0
    # Of the latest rollout: its update's diagnostics, and then its whole row of metrics.
    diagnostics: dict[str, float] = field(default_factory=dict)
    row: dict[str, float] = field(default_factory=dict)
    # True once there are weights and optimisers worth saving, and while they are whole.
    can_save: bool = False

    @property
    def settings(self) -> Settings:
        return self.module.settings

    @property
    def policies(self) -> list[Policy]:
        return list(self.module.group_policies.values())

    @property
    def state(self) -> RunState:
        return self.run.state

    @property
    def budget_is_spent(self) -> bool:
        return self.state.env_steps >= self.settings.total_timesteps
