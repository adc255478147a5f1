"""Measures the deterministic policy's action rate during a fit, with a few extra episodes."""

from typing import Any

from lightning.pytorch import Trainer

from ppo_lightning.callbacks.evaluation import EvaluationCallback
from ppo_lightning.callbacks.loop import TrainingLoop
from ppo_lightning.extensions.smoothness.penalty import ActionRatePenalty
from ppo_lightning.run.unasked import AutomaticEvaluator
from ppo_lightning.update.extension import SMOOTHNESS

# Each probe makes its environments anew, so their number is limited.
_MOST_PROBES, _MOST_EPISODES = 25, 100
_PURPOSE, _SHARE_OF_STEPS = "action rates", 0.06


class ActionRateProbe(EvaluationCallback):
    """Tells `ActionRatePenalty` the deterministic policy's rate, as the step allowance permits."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        loop = TrainingLoop.of(module)
        penalty, policies = loop.extensions[SMOOTHNESS], list(module.group_policies.values())
        assert isinstance(penalty, ActionRatePenalty)
        self._penalty = penalty
        self._unasked = AutomaticEvaluator(self._run, policies, loop.rollout_source)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: object) -> None:
        run, penalty = self._run, self._penalty
        since = run.state.env_steps - penalty.probed_at
        if run.budget_is_spent or since < run.settings.total_timesteps / _MOST_PROBES:
            return
        if count := self._unasked.episodes_accrued(_PURPOSE, _SHARE_OF_STEPS, _MOST_EPISODES):
            penalty.probed_at = run.state.env_steps
            found = self._on_rank_0(trainer, lambda: self._unasked.sample(_PURPOSE, count, key=4))
            if found and found.action_rate is not None:
                penalty.note_probe(found.action_rate)
