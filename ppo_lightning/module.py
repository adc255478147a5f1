"""`PPOModule`: the algorithm, and the methods that a user overrides to change it."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from ppo_lightning.algorithm.advantages import differential_advantages, generalized_advantages
from ppo_lightning.algorithm.losses import (
    ENTROPY_LOSS,
    POLICY_LOSS,
    VALUE_LOSS,
    clipped_surrogate_loss,
    squared_error_loss,
)
from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import Stream, generator, one_seed
from ppo_lightning.envs.layout import GameSpaces, Spaces
from ppo_lightning.envs.source import EnvSource, StoredEnv
from ppo_lightning.errors import PPOError
from ppo_lightning.files.checkpoint import checks, content, subclasses
from ppo_lightning.files.checkpoint.file import read_checkpoint
from ppo_lightning.files.checkpoint.migrations import SECTION, upgrade
from ppo_lightning.files.checkpoint.planning import plan_run
from ppo_lightning.files.export import export
from ppo_lightning.files.importing.sb3 import arguments_for
from ppo_lightning.files.importing.sb3_file import read_model
from ppo_lightning.files.importing.sb3_weights import copy_model
from ppo_lightning.files.video import record
from ppo_lightning.learning.objective import Minibatch
from ppo_lightning.learning.optimizers import make_optimizers
from ppo_lightning.learning.preset import OF_THE_WEIGHTS, stored_values
from ppo_lightning.lightning import private
from ppo_lightning.lightning.fit import Fit, attach
from ppo_lightning.lightning.metrics import evaluation_metrics
from ppo_lightning.lightning.refusals import check_assignment
from ppo_lightning.policy import prediction
from ppo_lightning.policy.cast import LONE_AGENT, Part, as_seen_in, make_policies, part_of
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.dataset import RolloutDataset
from ppo_lightning.rollout.evaluation import Evaluation, evaluate_in
from ppo_lightning.rollout.experience import Experience, TrainingEnvs
from ppo_lightning.rollout.games.evaluation import evaluate_game
from ppo_lightning.rollout.games.pool import look_like_rivals
from ppo_lightning.rollout.record import Rollout, Rollouts
from ppo_lightning.rollout.rules import play_rule
from ppo_lightning.settings.options import (
    DEFAULT,
    DEFAULT_N_ENVS,
    N_EPISODES,
    AgentOptions,
    Default,
    EnvLike,
    EnvOptions,
    EvaluationOptions,
    NetworkOptions,
    NormalizeOptions,
    Schedule,
    Settings,
    UpdateOptions,
)
from ppo_lightning.settings.references import to_plain
from ppo_lightning.settings.rules import integer


class PPOModule(LightningModule):
    """Proximal Policy Optimization in a Gymnasium or a PettingZoo environment.

    To change the algorithm, override `rewards`, `advantages`, `loss` or `configure_optimizers`.
    `ppo-lightning fit --help` lists the settings too. One that is left at `DEFAULT` takes its
    default, or the preset's choice.

    Args:
        env: An id, a factory, `module:name` of either, an `Env`, a `VectorEnv`, or one of
            PettingZoo's environments.
    """

    def __init__(
        self,
        env: EnvLike,
        *,
        preset: str | None = Settings.preset,
        total_timesteps: int = Settings.total_timesteps,
        seed: int | None = Settings.seed,
        n_envs: int | Default | None = DEFAULT,
        n_steps: int | Default = DEFAULT,
        batch_size: int | Default | None = DEFAULT,
        n_epochs: int | Default = DEFAULT,
        learning_rate: Schedule | Default = DEFAULT,
        gamma: float | Default = DEFAULT,
        gae_lambda: float | Default = DEFAULT,
        clip_range: Schedule | Default | None = DEFAULT,
        ent_coef: Schedule | Default = DEFAULT,
        vf_coef: float | Default = DEFAULT,
        max_grad_norm: float | Default | None = DEFAULT,
        target_kl: float | Default | None = DEFAULT,
        engine: str = Settings.engine,
        init_from: str | os.PathLike | None = Settings.init_from,
        env_options: EnvOptions | Mapping[str, Any] | None = None,
        network: NetworkOptions | Mapping[str, Any] | None = None,
        update: UpdateOptions | Mapping[str, Any] | None = None,
        normalize: NormalizeOptions | Mapping[str, Any] | None = None,
        evaluation: EvaluationOptions | Mapping[str, Any] | None = None,
        agents: AgentOptions | Mapping[str, Any] | None = None,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k in Settings.__dataclass_fields__}
        super().__init__()
        self.automatic_optimization = False
        given = Settings(**{k: v for k, v in arguments.items() if v is not DEFAULT})
        self._settings, self._run, start = plan_run(env, given)
        self._make_policies()
        if start:
            checks.require_same_policy(start, self.group_policies, self._run.spaces, self.settings)
            self.load_state_dict(start["state_dict"], strict=False)
        self._prediction_rng = generator(self._run.state.seed, Stream.PREDICTION)
        self.register_load_state_dict_pre_hook(self._run.take_progress_from)
        # A subclass's own arguments are found as Lightning always finds them.
        self.save_hyperparameters(ignore=["env", *arguments], logger=False)
        self.hparams.update(content.plain_settings(self._run, self.settings))

    def _make_policies(self) -> None:
        with seeded_globals(one_seed(self._run.state.seed, Stream.WEIGHTS)):
            self.policy, *others = make_policies(self._run.layouts, self.settings)
        if others:
            self.add_module(checks.MORE_POLICIES, nn.ModuleList(others))

    # The algorithm

    def train_dataloader(self) -> RolloutDataset:
        """Each epoch, the policy as it stands collects one rollout."""
        return RolloutDataset(lambda: Fit.of(self).collect())

    def training_step(self, rollout: Rollout | Rollouts, batch_idx: int) -> None:
        """K passes of clipped-surrogate and value updates over what the old policy collected.

        Args:
            rollout: What it collected. With several groups of agents, it has a part for each.
            batch_idx: Always 0, since an epoch is one rollout.
        """
        with Fit.of(self).updating(self, rollout) as lessons:
            for learner, own in lessons:  # only one, unless agents form several groups
                batch = learner.prepare(own, self.rewards(own))
                for k in range(self.settings.n_epochs):
                    if k == 0 or self.settings.update.recompute_advantages:
                        targets = learner.estimate_advantages(batch)  # by `advantages`
                    report = learner.run_pass(batch, targets)  # a step on `loss` for each minibatch
                    if report.passed_target_kl:
                        break

    def rewards(self, rollout: Rollout) -> Tensor:
        """What to learn from: [samples], in the environment's units. Reward scaling comes after.

        The returns that are logged stay the environment's own.

        Args:
            rollout: The transitions that were collected, with the environment's `rewards`.
        """
        return rollout.rewards

    def advantages(
        self, rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor
    ) -> Tensor:
        """Generalised advantage estimation. The critic's targets are the result plus `values`.

        Args:
            rollout: The transitions, whose `last` marks the end of each trajectory.
            rewards: [samples], scaled. The values and the result are in the same units.
            values: [samples], V(s) by the critic as it stands.
            next_values: [samples], V of what followed, or 0 after a termination.
        """
        gamma, gae_lambda = self.settings.gamma, self.settings.gae_lambda
        if rollout.is_endless:
            return differential_advantages(rewards, values, next_values, rollout.last, gae_lambda)
        return generalized_advantages(rewards, values, next_values, rollout.last, gamma, gae_lambda)

    def loss(self, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        """Named, weighted scalars, whose sum is minimised. Each is logged as `train/NAME`.

        Args:
            minibatch: The samples of this gradient step.
            outputs: What the networks, as they stand, make of them.
        """
        log_ratio = outputs.log_probs - minibatch.old_log_probs
        policy_loss = self.policy_loss(log_ratio, minibatch.advantages, minibatch.clip_range)
        value_loss = self.value_loss(outputs.values, minibatch.targets, minibatch.old_values)
        # Without a bonus, the backward pass need not go through the entropy.
        entropy = outputs.entropy if minibatch.ent_coef else outputs.entropy.detach()
        return {
            POLICY_LOSS: policy_loss,
            VALUE_LOSS: self.settings.vf_coef * value_loss,
            ENTROPY_LOSS: -minibatch.ent_coef * entropy.mean(),
        }

    def policy_loss(self, log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
        """The actor's loss on a minibatch; override it to try another.

        Args:
            log_ratio: [batch], log pi(a|s) - log pi_old(a|s).
            advantage: [batch], standardised if `normalize.advantages` is on.
            clip_range: Its schedule's value, which is infinite if clipping is off.
        """
        return clipped_surrogate_loss(log_ratio, advantage, clip_range)

    def value_loss(self, value: Tensor, target: Tensor, old_value: Tensor) -> Tensor:
        """The critic's loss on a minibatch; override it to try another.

        Args:
            value: [batch], what the critic says.
            target: [batch], what it should say.
            old_value: [batch], what it said when the advantages were last estimated.
        """
        return squared_error_loss(value, target)

    def configure_optimizers(self) -> Any:
        """An Adam for each network. A scheduler that is returned too steps once a rollout."""
        return make_optimizers(self, list(self.group_policies.values()), self.settings)

    # For a subclass or a callback

    @property
    def settings(self) -> Settings:
        """Those in force, with the preset's choices. They are fixed once the module is made."""
        return self._settings

    @property
    def group_policies(self) -> dict[str, Policy]:
        """Each group of agents' `actor`, `critic` and statistics, by the group's name."""
        names = self._run.roster.groups if self._run.roster else [LONE_AGENT]
        others = getattr(self, checks.MORE_POLICIES) if len(names) > 1 else ()
        return dict(zip(names, [self.policy, *others], strict=True))

    def _only_policy(self) -> Policy:
        if len(names := list(self.group_policies)) > 1:
            raise PPOError(f"Each of {names} has its own networks: use group_policies[name].")
        return self.policy

    @property
    def actor(self) -> nn.Module:
        """The network that chooses actions."""
        return self._only_policy().actor

    @property
    def critic(self) -> nn.Module:
        """The network that estimates values."""
        return self._only_policy().critic

    @property
    def env_steps(self) -> int:
        """Real transitions learned from so far, over all processes."""
        return self._run.state.env_steps

    @functools.cached_property
    def envs(self) -> TrainingEnvs:
        """During a fit, `call`, `get_attr` and `set_attr` reach the training environments."""
        return TrainingEnvs(self._experience)

    def _experience(self) -> Experience:
        return Fit.of(self).experience

    def seeded(self) -> AbstractContextManager[None]:
        """Within it, new layers follow `seed`. The global generators are left as they were."""
        return seeded_globals(self._run.next_seed(), self.device)

    def evaluate_actions(
        self,
        observations: Any,
        actions: Any,
        action_masks: Any = None,
        episode_starts: Any = None,
        *,
        agent: Any = None,
        env_state: Any = None,
    ) -> Outputs:
        """The networks, with gradients, on raw observations and the environment's own actions.

        Args:
            observations: A batch, as the environment gives them.
            actions: A batch, as the environment takes them.
            action_masks: As for `predict`.
            episode_starts: With memory, the rows are consecutive steps, and this has a flag for
                each that starts an episode.
            agent: With several agents, the one who observed and acted.
            env_state: With a central critic, the state that goes with each observation.
        """
        seen = as_seen_in(self._part_of(agent), observations, env_state)
        return prediction.evaluate_actions(*seen, actions, action_masks, episode_starts)

    def fit_statistics(
        self, observations: Any, *, agent: Any = None, env_state: Any = None
    ) -> None:
        """Set the observation statistics from data. `normalize.frozen` keeps them so.

        Args:
            observations: A batch, as the environment gives them.
            agent: With several agents, one of the group whose statistics these are.
            env_state: With a central critic, the state that goes with each observation.
        """
        prediction.fit_statistics(*as_seen_in(self._part_of(agent), observations, env_state))

    # Using the policy

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
        *,
        agent: Any = None,
    ) -> tuple[Any, Any]:
        """A valid action, and the memory's next state.

        Args:
            observation: One, or a batch, as the environment gives it.
            state: With memory, what the last call returned.
            episode_start: The memory is cleared where this is true.
            deterministic: Take the most likely action, and sample none.
            action_masks: A flag for each category, true where it is allowed. A mask within the
                observation is found by itself. `True` allows every action.
            agent: With several agents, the one who is to act.
        """
        rng = None if deterministic else self._prediction_rng
        seen = as_seen_in(self._part_of(agent), observation)
        return prediction.predict(*seen, state, episode_start, action_masks, rng)

    def predict_value(self, observation: Any, *, agent: Any = None, env_state: Any = None) -> Any:
        """The critic's estimate in the environment's reward units. A memory starts out empty.

        Args:
            observation: One, or a batch, as the environment gives it.
            agent: With several agents, the one whose return is meant.
            env_state: With a central critic, the state that goes with the observation.
        """
        return prediction.predict_value(*as_seen_in(self._part_of(agent), observation, env_state))

    def _part_of(self, agent: Any) -> Part:
        return part_of(agent, self._run.roster, self.group_policies)

    def evaluate(
        self,
        n_episodes: int | None = None,
        seed: int | None = None,
        deterministic: bool | None = None,
    ) -> Evaluation:
        """Play whole episodes. The defaults replay those of an evaluation during training.

        Args:
            n_episodes: How many; None is `evaluation.n_episodes`.
            seed: Decides the episodes' starts, and any sampling; None is the module's.
            deterministic: Take the most likely action; None is `evaluation.deterministic`.
        """
        options, source, run = self.settings.evaluation, self._evaluation_source(), self._run
        how = (
            N_EPISODES.apply(
                "n_episodes", options.n_episodes if n_episodes is None else n_episodes
            ),
            # Copies of a simulator may share one world, or a licence.
            run.source.own_count or self.settings.n_envs or DEFAULT_N_ENVS,
            integer(0).apply("seed", self._evaluation_seed() if seed is None else seed),
            options.deterministic if deterministic is None else deterministic,
        )
        if run.roster is None:
            return evaluate_in(source, self.policy, *how)
        policies = list(self.group_policies.values())
        return evaluate_game(source, run.roster, policies, run.state, *how)

    def _is_in_training(self) -> bool:
        trainer = private.trainer_of(self)
        return trainer is not None and trainer.training and not trainer.interrupted

    def _evaluation_source(self) -> EnvSource:
        return self._run.evaluation_source(self.settings, self._is_in_training())

    def _evaluation_seed(self) -> int:
        """Every evaluation of a run plays the same episodes, whatever seed a resume names."""
        given = self.settings.seed
        return self._run.state.seed if given is None or self._is_in_training() else given

    def export(self, path: str | os.PathLike[str], *, agent: Any = None) -> None:
        """Write the deterministic policy, statistics and all, as one file.

        Args:
            path: Its ending chooses the kind: `.onnx`, `.pt2`, `.py` for NumPy alone, or `.c`.
            agent: With several agents, the one whose policy it is.
        """
        export(self._part_of(agent), Path(path))

    # Lightning's wiring

    def test_dataloader(self) -> list[int]:
        # Lightning wants something to loop over; the episodes come from `evaluate`.
        return [0]

    def test_step(self, batch: Any, batch_idx: int) -> None:
        private.set_logging_step(self.trainer, self.env_steps)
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
        """Load a policy without making its environment.

        Args:
            checkpoint_path: A path, a URL that fsspec can open, or a binary file.
            map_location: The device to put the module on.
            allow_import: Code that the checkpoint names is imported only from these modules.
            strict: False allows weights that are missing, or that the class has no place for.
            weights_only: False allows Python objects in the file, which can run code.
            **overrides: Arguments of the module. They beat the stored ones.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only is not False)
        arguments = content.stored_arguments(checkpoint, overrides, allow_import)
        arguments["env"] = StoredEnv(arguments["env"], content.stored_spaces(checkpoint))
        module = subclasses.construct(
            cls, subclasses.taken_by(cls, arguments, overrides), overrides
        )
        module.on_load_checkpoint(checkpoint)
        extra = checkpoint["state_dict"].keys() - module.state_dict().keys()
        if extra and strict is not False:
            raise PPOError(
                f"The checkpoint also holds {min(extra)}. Load it with the class that trained it, "
                f"{module._run.state.trained_by}, or with strict=False."
            )
        module.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    @classmethod
    def from_sb3(
        cls, path: str | os.PathLike[str], env: EnvLike, *, statistics: Any = None, **settings: Any
    ) -> Self:
        """A module that acts as a Stable-Baselines3 PPO model does, and can train on.

        It needs no Stable-Baselines3, and runs none of the code that the files name.

        Args:
            path: The `.zip` that `PPO.save` or `MaskablePPO.save` wrote.
            env: The environment, as for `PPOModule`, without any `VecNormalize`.
            statistics: The path of the file that `VecNormalize.save` wrote, or a `VecNormalize`.
                False takes the weights alone.
            **settings: Arguments of the module. They beat those that the model was trained with.
        """
        model = read_model(path)
        module = cls(env, **arguments_for(model, statistics, env, settings))
        copy_model(model, statistics, module.policy)
        return module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = to_plain(dict(self.hparams))
        # After ddp_spawn, the caller's module has never met its Trainer or any optimiser.
        if checkpoint.get("optimizer_states") == []:
            checkpoint["optimizer_states"] = self._run.optimizer_states
            checkpoint["lr_schedulers"] = self._run.lr_schedulers
        trainer = private.trainer_of(self)
        precision = trainer.precision if trainer else "32-true"
        section = content.section(self._run, precision)
        checkpoint.setdefault(SECTION, {}).update(section)
        private.move_to_epoch_boundary(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint)
        self._keep_presets_choices(checkpoint["hyper_parameters"])
        policies, spaces = self.group_policies, self._run.spaces
        checks.require_same_policy(checkpoint, policies, spaces, self.settings, ["learn_std"])
        self._run.restore(checkpoint)
        self.hparams.update(content.plain_settings(self._run, self.settings))
        if self.hparams["learning_rate"] != checkpoint["hyper_parameters"]["learning_rate"]:
            self._run.state.held_rates = []
        trainer = private.trainer_of(self)
        if trainer is not None and trainer.state.fn == TrainerFn.FITTING:
            checks.require_resumable(checkpoint)
            for note in checks.resume_notes(checkpoint, self.settings):
                rank_zero_info(note)

    def _keep_presets_choices(self, stored: Mapping[str, Any]) -> None:
        """A run goes on as it began, even if the preset would choose otherwise today."""
        before, values = self.settings, stored_values(stored, self._run.left_open)
        if values:
            self._settings = before.changed(content.usable(values))
        if attrgetter(*OF_THE_WEIGHTS)(self.settings) != attrgetter(*OF_THE_WEIGHTS)(before):
            self._make_policies()

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook comes soon enough: by the first, Lightning has settled its limit on epochs, and
        # has chosen the checkpoint to resume from.
        super(PPOModule, type(self)).trainer.__set__(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer):
            attach(trainer, self, self._run, PPOModule)

    def __setattr__(self, name: str, value: Any) -> None:
        # It only objects to assignments that `nn.Module` would accept and nothing would read.
        check_assignment(vars(self).get("_settings"), name, value)
        super().__setattr__(name, value)


def record_episodes(module: PPOModule, path: Path, n_episodes: int) -> Evaluation:
    """For the command: film the first episodes of an evaluation."""
    n_episodes, seed = N_EPISODES.apply("n_episodes", n_episodes), module._evaluation_seed()
    policies, source = list(module.group_policies.values()), module._evaluation_source()
    deterministic = module.settings.evaluation.deterministic
    return record(policies, module._run.roster, source, path, n_episodes, seed, deterministic)


def spaces_of(module: PPOModule) -> Spaces | GameSpaces:
    return module._run.spaces


def evaluate_as_rivals(module: PPOModule) -> tuple[Evaluation, bool]:
    """For `compare`: also against a random player, and whether the agents' returns do cancel."""
    state = module._run.state
    # A run with a pool takes its agents for rivals, whatever their returns say.
    in_self_play = [episode for episode in state.recent_episodes if "against_pool" not in episode]
    were_rivals, state.are_rivals = state.are_rivals, True
    try:
        return module.evaluate(), look_like_rivals(in_self_play) if state.pool else were_rivals
    finally:
        state.are_rivals = were_rivals


def returns_of_rule(module: PPOModule, rule: Callable[[Any], Any]) -> list[float]:
    """For `compare`: a function of the observation plays the episodes of an evaluation."""
    n_episodes, seed = module.settings.evaluation.n_episodes, module._evaluation_seed()
    return play_rule(module._evaluation_source(), rule, n_episodes, seed)
