"""Gives a `Learner` access to the Trainer's backward pass, optimisers and schedulers."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ppo_lightning.callbacks import private
from ppo_lightning.checkpoint.migrations import add_frozen_parameters
from ppo_lightning.errors import PPOError
from ppo_lightning.run.live import LiveRun
from ppo_lightning.torch_private import backward, mark_as_stepped
from ppo_lightning.update.adam import LeanAdam, step_of
from ppo_lightning.update.adapter import GradientStep
from ppo_lightning.update.objective import UserMethods
from ppo_lightning.update.optimizers import held_by

_STEP_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


class LightningAdapter:
    """Gives the PPO update access to a Lightning Trainer's optimisers, schedulers and precision.

    It implements `TrainerAdapter`. `base` is `PPOModule`, with which the module is compared to find
    the methods that the user overrode. If agents form several groups, each with its own policy, an
    adapter may serve one `group`, and `others` are the other groups' policies.
    """

    def __init__(
        self,
        trainer: Trainer,
        objective: UserMethods,
        base: type,
        group: str | None = None,
        others: Sequence[nn.Module] = (),
    ) -> None:
        self._group, self._others = group, others
        self._trainer, self._base = trainer, base
        self.model, self.objective = trainer.lightning_module, objective
        self._wrapped_trainable = self._trainable()
        # Each scheduler's step count after the library last stepped it.
        self._stepped: dict[object, int] = {}
        wrapper, saved = trainer.strategy.model, self.model.state_dict()
        buffers = [name for name, _ in self.model.named_buffers() if name in saved]
        if isinstance(wrapper, DistributedDataParallel) and all(
            name.endswith(".trained_with_masks") for name in buffers
        ):
            # No buffer of a stock policy differs between processes, so spare the collectives.
            wrapper.broadcast_buffers = False

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The Trainer's optimisers, except those that hold only other groups' parameters."""
        if not self._others:
            return self._trainer.optimizers
        theirs = {parameter for other in self._others for parameter in other.parameters()}
        return [one for one in self._trainer.optimizers if not theirs.issuperset(held_by([one]))]

    def for_group(self, name: str, policies: Mapping[str, nn.Module]) -> "LightningAdapter":
        """Return the Trainer adapter for the group of agents `name`, who share one policy.

        It leaves out the other groups' optimisers. With only one group, this adapter is returned.
        """
        if len(policies) == 1:
            return self
        others = [policy for group, policy in policies.items() if group != name]
        return LightningAdapter(self._trainer, self.objective, self._base, name, others)

    def with_objective(self, objective: UserMethods) -> "LightningAdapter":
        """Return an adapter that trains on another `objective`, as if `loss` were overridden."""
        other = copy.copy(self)
        other.objective = objective
        return other

    @property
    def schedulers(self) -> Sequence[LRScheduler]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def step_schedulers(self) -> None:
        """Step each learning-rate scheduler that is due after this rollout.

        A scheduler that needs a metric is left to the user, with a warning if it is not stepped.
        """
        for config in self._trainer.lr_scheduler_configs:
            scheduler, name = config.scheduler, type(config.scheduler).__name__
            count = getattr(scheduler, "last_epoch", 0)
            mark_as_stepped(scheduler.optimizer)
            if self._needs_a_metric(scheduler):
                if self._stepped.get(scheduler) == 0 == count:
                    rank_zero_warn(f"{name} has not been stepped yet, which is left to you.")
                self._stepped[scheduler] = count
            elif count > self._stepped.get(scheduler, count):
                # The user stepped it too. `check_schedulers` raises once this update is committed.
                continue
            elif (self._trainer.current_epoch + 1) % config.frequency == 0:
                self.model.lr_scheduler_step(scheduler, None)
                # An `lr_scheduler_step` that does nothing leaves the stepping to the user.
                if (after := getattr(scheduler, "last_epoch", 0)) != count:
                    self._stepped[scheduler] = after

    def check_schedulers(self) -> None:
        """Raise if both the user and the library step a scheduler, or if nothing can step it."""
        for scheduler in self.schedulers:
            name, count = type(scheduler).__name__, getattr(scheduler, "last_epoch", 0)
            if not self._needs_a_metric(scheduler):
                if count > self._stepped.get(scheduler, count):
                    raise PPOError(
                        f"{name} steps once a rollout by itself, and you step it too. Remove your "
                        "call, or override lr_scheduler_step to do nothing."
                    )
            elif scheduler not in self._stepped and not self._runs_users_hooks():
                raise PPOError(
                    f"{name} needs a metric, so nothing steps it. Call its step in "
                    "on_train_epoch_end, with a value of trainer.callback_metrics."
                )

    def _needs_a_metric(self, scheduler: LRScheduler) -> bool:
        """Return whether this is a `ReduceLROnPlateau` that no custom `lr_scheduler_step` steps."""
        return isinstance(scheduler, ReduceLROnPlateau) and not self.overrides("lr_scheduler_step")

    def _runs_users_hooks(self) -> bool:
        """Return whether the fit runs any hook or callback that the user wrote."""
        methods = [name for name in dir(ModelHooks) if name.startswith("on_")]
        methods += ["training_step", "rewards", "advantages", "loss", "evaluate"]
        return any(map(self.overrides, methods)) or any(
            isinstance(callback, LambdaCallback)
            or not type(callback).__module__.startswith(("lightning.", "ppo_lightning."))
            for callback in private.callbacks_of(self._trainer)
        )

    def warn_of_unused_rate(self, peak: float, is_resumed: bool) -> None:
        """Warn if no optimiser uses the user's `learning_rate`, whose highest value is `peak`."""
        scheduled = [scheduler.optimizer for scheduler in self.schedulers]
        free = [one for one in self.optimizers if not (is_resumed and one in scheduled)]
        # A scheduler may have lowered the rate already, and keeps the first under another key.
        rates = [
            float(group[key])
            for optimizer in free
            for group in optimizer.param_groups
            for key in group.keys() & {"lr", "initial_lr", "max_lr"}
        ]
        if not any(math.isclose(rate, peak, rel_tol=1e-6) for rate in rates):
            cause = (
                "configure_optimizers sets another rate, which is the one in force. Change it "
                "there, or make the optimiser with lr=self.settings.learning_rate."
                if free
                else "a resumed scheduler goes on from its stored rate. For another, start a new "
                "run with init_from."
            )
            rank_zero_warn(f"learning_rate asks for {peak:g}, but {cause}")

    def accept_old_optimizers(self) -> None:
        """Let each Adam optimiser load its state from an old checkpoint, of format version 1.

        That format has no entries for frozen parameters, so a hook adds them.
        """
        for optimizer in self.optimizers:
            if isinstance(optimizer, LeanAdam):
                optimizer.register_load_state_dict_pre_hook(add_frozen_parameters)

    def keep_optimizers(self, run: LiveRun) -> None:
        """Store the state of the optimisers and schedulers in `run`, for a later fit or save."""
        run.optimizer_states = [optimizer.state_dict() for optimizer in self.optimizers]
        run.lr_schedulers = [scheduler.state_dict() for scheduler in self.schedulers]

    def load_optimizers(self, run: LiveRun) -> None:
        """Restore the optimisers and schedulers from the state that `run` holds, if any."""
        for optimizer, state in zip(self.optimizers, run.optimizer_states, strict=False):
            optimizer.load_state_dict(state)
        for scheduler, state in zip(self.schedulers, run.lr_schedulers, strict=False):
            scheduler.load_state_dict(state)

    def overrides(self, method: str) -> bool:
        is_extended = method == "loss" and self.objective is not self.model
        return is_extended or _replaces(self.model, self._base, method)

    def obstacles(self) -> Iterator[str]:
        """Yield each reason why the backward pass and optimiser step must go through Lightning.

        Mixed precision or a user's hook is such a reason. Any of them rules out a faster path, such
        as training with the compiled Numba kernels.
        """
        trainer, plugin = self._trainer, self._trainer.precision_plugin
        if type(plugin) is not Precision or self.model.dtype != torch.float32:
            yield f"the precision is {trainer.precision} ({type(plugin).__name__})"
        if type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy):
            yield f"the strategy is {type(trainer.strategy).__name__}"
        for name in filter(self.overrides, ("backward", "manual_backward", *_STEP_HOOKS)):
            yield f"{type(self.model).__name__} overrides {name}"
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for name in _STEP_HOOKS:
                if _replaces(callback, Callback, name):
                    yield f"the callback {type(callback).__name__} has the hook {name}"

    def precision(self) -> AbstractContextManager[Any]:
        """Return the context, such as autocast, in which forward passes must run."""
        plugin = self._trainer.precision_plugin
        return contextlib.nullcontext() if type(plugin) is Precision else plugin.forward_context()

    def gradient_step(self) -> GradientStep:
        """Return the backward and step functions that suit the strategy, precision and hooks."""
        # Lightning's wrappers around the step and the backward pass each cost a tenth of a small
        # update, and on one device they serve only its hooks.
        is_hooked = any(self.obstacles())
        found: Any = self.model.optimizers() if is_hooked else self.optimizers
        listed, own = found if isinstance(found, list) else [found], self.optimizers
        optimizers = [one for one in listed if getattr(one, "optimizer", one) in own]
        backward: Callable[[Tensor], None] = self.model.manual_backward
        if isinstance(self._trainer.strategy.model, DistributedDataParallel):
            if self._others or self._trainable() != self._wrapped_trainable:
                backward = self._backward_without_ddp
        elif not is_hooked:
            backward = _bare_backward
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if scaler is not None:
            return GradientStep(
                backward,
                scaler.get_scale,
                [partial(_step_scaled, scaler, optimizers)],
                is_scaled=True,
            )
        return GradientStep(backward, lambda: 1.0, list(map(step_of, optimizers)))

    def _trainable(self) -> set[Tensor]:
        return {p for p in self.model.parameters() if p.requires_grad and p.numel()}

    def _backward_without_ddp(self, loss: Tensor) -> None:
        """Run the backward pass without DDP's synchronisation, and average the gradients here.

        DDP itself expects exactly the parameters that were trainable when it wrapped the module.
        """
        strategy: Any = self._trainer.strategy
        with strategy.block_backward_sync():
            self.model.manual_backward(loss)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        means = strategy.reduce(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, mean in zip(
            gradients, means.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view(gradient.shape))

    def say(self, message: str) -> None:
        """Log a message on rank 0, naming the group of agents if there are several."""
        rank_zero_info(f"{message} (Group {self._group}.)" if self._group else message)


def _step_scaled(scaler: Any, optimizers: Sequence[Any]) -> None:
    """Step several optimisers under one gradient scaler, and then update the scale once.

    All step at the scale of their shared backward pass. After an overflow, none does.
    """
    found = {one: [p.grad for p in held_by([one]) if p.grad is not None] for one in optimizers}
    # The scaler refuses an optimiser that has no gradients.
    if not (busy := [optimizer for optimizer in optimizers if found[optimizer]]):
        return
    gradients = [gradient for optimizer in busy for gradient in found[optimizer]]
    is_finite = bool(nn.utils.get_total_norm(gradients, torch.inf).isfinite())
    # Lightning would change the scale after each optimiser's step.
    scaler.update = lambda: None
    try:
        for optimizer in busy:
            if is_finite:
                optimizer.step()
            else:
                # This is how the scaler learns of the overflow.
                scaler.unscale_(optimizer.optimizer)
    finally:
        del scaler.update
    scaler.update()


def _bare_backward(loss: Tensor) -> None:
    backward([loss])


def _replaces(instance: object, base: type, method: str) -> bool:
    """Return whether `instance` overrides `base`'s method, in its class or on itself."""
    return getattr(getattr(instance, method), "__func__", None) is not getattr(base, method)
