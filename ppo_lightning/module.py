"""`PPOModule`: the algorithm, and the wiring around it."""

import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from ppo_lightning.algorithm.losses import clipped_surrogate_loss, squared_error_loss
from ppo_lightning.algorithm.seeds import Stream, fresh_seed, generator, spawn_seeds
from ppo_lightning.config import (
    EnvLike,
    EnvOptions,
    EvaluationOptions,
    NetworkOptions,
    NormalizeOptions,
    Schedule,
    Settings,
    UpdateOptions,
)
from ppo_lightning.envs.layout import Layout
from ppo_lightning.envs.source import EnvSource, StoredEnv
from ppo_lightning.errors import PPOError
from ppo_lightning.policy import prediction
from ppo_lightning.policy.export import export
from ppo_lightning.policy.policy import Policy
from ppo_lightning.references import to_plain
from ppo_lightning.rollout.dataset import RolloutDataset
from ppo_lightning.rollout.evaluation import Evaluation, evaluate_in
from ppo_lightning.rollout.footprint import check_footprint
from ppo_lightning.rollout.minibatches import draw_minibatches
from ppo_lightning.rollout.record import Rollout
from ppo_lightning.training import checkpoint_content as content
from ppo_lightning.training.attach import attach, guard_checkpoints, hide_noise
from ppo_lightning.training.checkpoint_file import SECTION, check_format, read_checkpoint
from ppo_lightning.training.internals import move_to_epoch_boundary, set_logging_step
from ppo_lightning.training.metrics import evaluation_metrics
from ppo_lightning.training.optimizers import make_optimizers
from ppo_lightning.training.run import Run
from ppo_lightning.training.state import RunState, take_back
from ppo_lightning.validation import integer

hide_noise()


class PPOModule(LightningModule):
    """Proximal Policy Optimization in a Gymnasium environment.

    `env` is an id, a factory, an `Env` or a `VectorEnv`. The other arguments are explained in
    docs/settings.md and by `ppo-lightning fit --help`.
    """

    def __init__(
        self,
        env: EnvLike,
        *,
        total_timesteps: int = Settings.total_timesteps,
        seed: int | None = Settings.seed,
        n_envs: int | None = Settings.n_envs,
        n_steps: int = Settings.n_steps,
        batch_size: int | None = Settings.batch_size,
        n_epochs: int = Settings.n_epochs,
        learning_rate: Schedule = Settings.learning_rate,
        gamma: float = Settings.gamma,
        gae_lambda: float = Settings.gae_lambda,
        clip_range: Schedule | None = Settings.clip_range,
        ent_coef: Schedule = Settings.ent_coef,
        vf_coef: float = Settings.vf_coef,
        max_grad_norm: float | None = Settings.max_grad_norm,
        target_kl: float | None = Settings.target_kl,
        engine: str = Settings.engine,
        init_from: str | os.PathLike | None = Settings.init_from,
        env_options: EnvOptions | Mapping[str, Any] | None = None,
        network: NetworkOptions | Mapping[str, Any] | None = None,
        update: UpdateOptions | Mapping[str, Any] | None = None,
        normalize: NormalizeOptions | Mapping[str, Any] | None = None,
        evaluation: EvaluationOptions | Mapping[str, Any] | None = None,
    ) -> None:
        given = {
            name: value for name, value in locals().items() if name in Settings.__dataclass_fields__
        }
        super().__init__()
        self.automatic_optimization = False
        self.settings = settings = Settings(**given)
        self._state = RunState(fresh_seed() if settings.seed is None else settings.seed)
        self._optimizer_states: list[dict[str, Any]] = []
        self.register_load_state_dict_pre_hook(take_back)
        self._prediction_rng = generator(self._state.seed, Stream.PREDICTION)

        self._source = source = EnvSource(env, settings.env_options)
        check_footprint(settings, settings.n_envs or 1)
        layout = Layout(source.spaces(), settings)
        if not isinstance(env, StoredEnv):
            longest = source.time_limit or settings.env_options.episode_cutoff
            check_footprint(settings, source.count(settings.n_envs), layout, longest)
            if settings.evaluation.every:
                layout.require_same(
                    self._evaluation_source(in_training=True).spaces(), "evaluation.env"
                )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spawn_seeds(1, self._state.seed, Stream.WEIGHTS)[0])
            self.policy = Policy(layout, settings)
        if settings.init_from:
            checkpoint = read_checkpoint(settings.init_from)
            content.require_fit(checkpoint, self)
            self.load_state_dict(checkpoint["state_dict"], strict=False)
        # A subclass's own arguments are found as Lightning always finds them.
        self.save_hyperparameters(ignore=["env", *given], logger=False)
        self._refresh_hyperparameters()

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        """K passes of clipped-surrogate and value updates over what the old policy collected."""
        settings, engine = self.settings, self._run.engine
        with self._run.updating() as update:
            batch = engine.prepare(rollout)
            for k in range(settings.n_epochs):
                if k == 0 or settings.update.recompute_advantages:
                    update.targets = engine.estimate_advantages(batch)
                minibatches = draw_minibatches(batch, settings, update.rng)
                report = engine.run_pass(batch, update.targets, minibatches, update.coefficients)
                update.record(report)
                if report.passed_target_kl:
                    break

    def policy_loss(self, log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
        """The actor's loss on a minibatch; override it to try another. Inputs are [batch].

        `log_ratio` is log pi(a|s) - log pi_old(a|s). With clipping off, `clip_range` is infinite.
        """
        return clipped_surrogate_loss(log_ratio, advantage, clip_range)

    def value_loss(self, value: Tensor, target: Tensor, old_value: Tensor) -> Tensor:
        """The critic's loss on a minibatch; override it to try another. Inputs are [batch].

        `old_value` is what the critic said when the advantages were last estimated.
        """
        return squared_error_loss(value, target)

    def train_dataloader(self) -> RolloutDataset:
        return RolloutDataset(lambda: self._run.collect())

    def configure_optimizers(self) -> Any:
        return make_optimizers(self, self.policy, self.settings.learning_rate)

    @property
    def actor(self) -> nn.Module:
        return self.policy.actor

    @property
    def critic(self) -> nn.Module:
        return self.policy.critic

    @property
    def env_steps(self) -> int:
        """Real transitions learned from so far, over all processes."""
        return self._state.env_steps

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """A valid action for one raw observation or a batch, and the memory's next state.

        With memory, pass back the `state` that the last call returned. It is cleared where
        `episode_start` is true.
        """
        rng = None if deterministic else self._prediction_rng
        return prediction.predict(self.policy, observation, state, episode_start, action_masks, rng)

    def predict_value(self, observation: Any) -> Any:
        """The critic's estimate in the environment's reward units. A memory starts out empty."""
        return prediction.predict_value(self.policy, observation)

    def evaluate(
        self, n_episodes: int | None = None, seed: int | None = None, deterministic: bool = True
    ) -> Evaluation:
        """Play whole episodes. The defaults replay those of an evaluation during training."""
        settings, source = self.settings, self._evaluation_source()
        n_episodes = integer(1).apply(
            "n_episodes", settings.evaluation.n_episodes if n_episodes is None else n_episodes
        )
        seed = integer(0).apply("seed", self._state.seed if seed is None else seed)
        return evaluate_in(source, self.policy, n_episodes, seed, deterministic)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the deterministic policy, statistics and all, as `.onnx` or `.pt2`."""
        export(self.policy, Path(path))

    def test_dataloader(self) -> list[int]:
        # Lightning wants something to loop over; the episodes come from `evaluate`.
        return [0]

    def test_step(self, batch: Any, batch_idx: int) -> None:
        set_logging_step(self.trainer, self.env_steps)
        self.log_dict(evaluation_metrics(self.evaluate()), batch_size=1)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        *,
        allow_import: Collection[str] = (),
        strict: bool | None = None,
        weights_only: bool | None = None,
        **overrides: Any,
    ) -> Self:
        """Load a policy without making its environment. `overrides` beat the stored arguments.

        Code that the checkpoint names is imported only from the modules in `allow_import`.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only is not False)
        arguments = content.stored_arguments(checkpoint, overrides, allow_import)
        arguments["env"] = StoredEnv(arguments["env"], content.stored_spaces(checkpoint))
        signature = inspect.signature(cls).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values()):
            arguments = {k: v for k, v in arguments.items() if k in signature or k in overrides}
        module = cls(**arguments)
        module.on_load_checkpoint(checkpoint)
        extra = checkpoint["state_dict"].keys() - module.state_dict().keys()
        if extra and strict is not False:
            raise PPOError(
                f"The checkpoint also holds {min(extra)}. Load it with the class that trained it, "
                f"{module._state.trained_by}, or with strict=False."
            )
        module.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = to_plain(dict(self.hparams))
        # After ddp_spawn, the caller's module has never met its Trainer or any optimiser.
        if checkpoint.get("optimizer_states") == []:
            checkpoint["optimizer_states"] = self._optimizer_states
        precision = self._trainer.precision if self._trainer else "32-true"
        checkpoint.setdefault(SECTION, {}).update(
            content.section(self.policy, self._state, precision)
        )
        move_to_epoch_boundary(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint)
        content.require_fit(checkpoint, self, also_fixed=["learn_std"])
        self._state = RunState(**checkpoint[SECTION]["run"])
        self._optimizer_states = checkpoint.get("optimizer_states", [])
        self._refresh_hyperparameters()
        if self._trainer is not None and self._trainer.state.fn == TrainerFn.FITTING:
            for note in content.resume_notes(checkpoint, self.settings):
                rank_zero_info(note)

    def _refresh_hyperparameters(self) -> None:
        self.hparams.update(content.plain_settings(self._source, self.settings, self._state.seed))

    def _evaluation_source(self, in_training: bool = False) -> EnvSource:
        env = self.settings.evaluation.env
        in_training |= (
            self._trainer is not None and self._trainer.training and not self._trainer.interrupted
        )
        if in_training and self._source.is_instance and (env is None or env is self._source.env):
            raise PPOError(
                "env is an instance, which is never copied, so evaluating during training needs an "
                "environment of its own in evaluation.env."
            )
        return (
            self._source
            if env is None
            else EnvSource(env, self.settings.env_options, "evaluation.env")
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("actor", "critic"):
            raise PPOError(f"Give your own {name} as PPOModule(..., network={{'{name}': module}}).")
        if isinstance(value, int | float) and value != getattr(
            vars(self).get("settings"), name, value
        ):
            rank_zero_warn(
                f"Assigning {name} changes nothing: pass it when you make or load the module."
            )
        super().__setattr__(name, value)
        # The earliest sign of a fit: by the first hook, Lightning has settled its epoch limit.
        if name == "trainer" and isinstance(value, Trainer):
            hide_noise()
            guard_checkpoints(value)
            if value.state.fn == TrainerFn.FITTING:
                attach(value, Run(self, PPOModule))

    @property
    def _run(self) -> Run:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return next(callback for callback in callbacks if isinstance(callback, Run))
