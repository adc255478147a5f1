"""Defines `PPOModule`: the PPO algorithm, and the methods that a user overrides to change it.

Start reading at `training_step`. Rollouts are collected in rollout/collector.py, each update is run
by update/learner.py, and callbacks/loop.py ties both to Lightning's Trainer.
"""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, cast

from lightning.pytorch import LightningModule, Trainer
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
from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.callbacks import checkpoints, private
from ppo_lightning.callbacks.attach import attach
from ppo_lightning.callbacks.loop import TrainingLoop
from ppo_lightning.callbacks.metrics import evaluation_metrics
from ppo_lightning.callbacks.refusals import check_children, with_fixed_settings
from ppo_lightning.checkpoint import checks
from ppo_lightning.checkpoint.migrations import upgrade
from ppo_lightning.envs.making.source import StoredEnv
from ppo_lightning.errors import PPOError
from ppo_lightning.policy import prediction
from ppo_lightning.policy.agents import (
    SINGLE_AGENT,
    AgentPolicy,
    agent_policy,
    make_policies,
    policy_input,
)
from ppo_lightning.policy.familiarity import unfamiliar_features
from ppo_lightning.policy.outputs import Outputs
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.dataset import RolloutDataset, RolloutSource, TrainingEnvs
from ppo_lightning.rollout.evaluation import Evaluation
from ppo_lightning.rollout.rollout import GroupRollouts, Rollout
from ppo_lightning.run.evaluator import PolicyEvaluator
from ppo_lightning.run.planning import plan_run
from ppo_lightning.settings.options import (
    DEFAULT,
    AgentOptions,
    Default,
    EnvLike,
    EnvOptions,
    EvaluationOptions,
    ExplorationOptions,
    NetworkOptions,
    NormalizeOptions,
    Schedule,
    SetOptions,
    Settings,
    UpdateOptions,
)
from ppo_lightning.settings.rules import integer
from ppo_lightning.update.extension import Extension, ExtensionContext, built_in_extensions
from ppo_lightning.update.horizon import value_scale_at
from ppo_lightning.update.objective import Minibatch
from ppo_lightning.update.optimizers import make_optimizers


@with_fixed_settings
class PPOModule(LightningModule):
    """Proximal Policy Optimization in a Gymnasium or a PettingZoo environment.

    Train the module with a Lightning `Trainer`. Each Lightning epoch collects one rollout and runs
    one PPO update on it. To change the algorithm, override `rewards`, `advantages`, `loss` or
    `configure_optimizers`.

    `ppo-lightning fit --help` lists the settings too. A setting that is left at `DEFAULT` takes its
    default, or the preset's choice.

    Args:
        env: An id, a factory, `module:name` of either, an `Env`, a `VectorEnv`, a robot
            simulator, or one of PettingZoo's environments.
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
        demonstrations: str
        | os.PathLike
        | Mapping[str, Any]
        | Callable[[Any], Any]
        | None = Settings.demonstrations,
        constraints: Mapping[str, float] | None = None,
        env_options: EnvOptions | Mapping[str, Any] | None = None,
        network: NetworkOptions | Mapping[str, Any] | None = None,
        sets: SetOptions | Mapping[str, Any] | None = None,
        update: UpdateOptions | Mapping[str, Any] | None = None,
        exploration: ExplorationOptions | Mapping[str, Any] | None = None,
        normalize: NormalizeOptions | Mapping[str, Any] | None = None,
        evaluation: EvaluationOptions | Mapping[str, Any] | None = None,
        agents: AgentOptions | Mapping[str, Any] | None = None,
    ) -> None:
        given = Settings.among(locals())
        if given.demonstrations is not None and not isinstance(env, StoredEnv):
            from ppo_lightning.extensions.cloning.teachers import with_the_teachers_keys

            given = with_the_teachers_keys(given)
        super().__init__()
        self.automatic_optimization = False
        self.live_run, start = plan_run(env, given)
        self._make_policies()
        if start:
            from ppo_lightning.extensions.warm_start.start import start_from

            start_from(start, self, self.live_run)
        self._prediction_rng = generator(self.live_run.state.seed, RandomStream.PREDICTION)
        self.register_load_state_dict_pre_hook(self.live_run.take_progress_from)
        # Lightning records a subclass's own arguments as usual. Ours are stored as plain values.
        self.save_hyperparameters(ignore=["env", *vars(given)], logger=False)
        self.hparams.update(self.live_run.plain_settings())

    # The algorithm

    def train_dataloader(self) -> RolloutDataset:
        """Return a dataset that collects one rollout per Trainer epoch with the current policy."""
        return RolloutDataset(lambda: TrainingLoop.of(self).collect())

    def training_step(self, rollout: Rollout | GroupRollouts, batch_idx: int) -> None:
        """Run one PPO update: `n_epochs` epochs of minibatch gradient steps on one rollout.

        The update ends early if the policy's KL divergence goes too far past `target_kl`.

        Args:
            rollout: The collected transitions. With several groups of agents, each has its own.
            batch_idx: Always 0, since a Trainer epoch holds one rollout.
        """
        # `train_dataloader`, above, has collected the rollout: see rollout/collector.py.
        with TrainingLoop.of(self).updating(self, rollout) as groups:
            # There is one `Learner` (update/learner.py) for each policy, so usually just one.
            for learner, collected in groups:
                batch = learner.prepare(collected, self.rewards(collected))
                for epoch in range(self.settings.n_epochs):
                    # Run the critic, then `advantages`, below, or the fused engine's equivalent.
                    if epoch == 0 or self.settings.update.recompute_advantages:
                        targets = learner.estimate_advantages(batch)
                    # For each minibatch, compute `loss`, below, and take a gradient step. The loop
                    # is in update/epochs.py, and as one kernel in fused/kernels/updating.py.
                    report = learner.run_pass(batch, targets)
                    if report.passed_target_kl:
                        break

    # The methods to override

    def rewards(self, rollout: Rollout) -> Tensor:
        """Return the rewards to learn from, as [samples]. Override this to shape them.

        They are in the environment's units, and reward scaling comes afterwards. The episode
        returns that are logged stay the environment's own.

        Args:
            rollout: The transitions that were collected, with the environment's `rewards`.
        """
        return rollout.rewards

    def advantages(
        self, rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor
    ) -> Tensor:
        """Return each sample's advantage, by generalised advantage estimation (GAE).

        The critic's targets are the result plus the critic's outputs. Unless this method is
        overridden, the fused engine computes the same in its compiled kernels, without calling it.

        Args:
            rollout: The transitions, whose `last` marks the end of each trajectory.
            rewards: [samples], scaled. The values and the result are in the same units.
            values: [samples], V(s) from the current critic. With `update.time_aware`, it has been
                scaled by the time that is left in the episode.
            next_values: [samples], V of the next observation, or 0 where there is no bootstrapping.
        """
        steps, gae_lambda = (rewards, values, next_values, rollout.last), rollout.gae_lambda
        if rollout.is_endless:
            return differential_advantages(*steps, gae_lambda, rollout.durations)
        return generalized_advantages(*steps, rollout.discounts, gae_lambda)

    def loss(self, minibatch: Minibatch, outputs: Outputs) -> dict[str, Tensor]:
        """Return the weighted terms of a minibatch's loss, by name. Their sum is minimised.

        Each term is a scalar, and is logged as `train/NAME`. Unless this method, `policy_loss` or
        `value_loss` is overridden, the fused engine computes all three in its compiled kernels,
        without calling them.

        Args:
            minibatch: The samples of this gradient step.
            outputs: The current actor's and critic's outputs for those samples.
        """
        log_ratio = outputs.log_probs - minibatch.old_log_probs
        policy_loss = self.policy_loss(log_ratio, minibatch.advantages, minibatch.clip_range)
        value_loss = self.value_loss(outputs.values, minibatch.targets, minibatch.old_values)
        entropy, has_bonus = outputs.entropy, self.settings.ent_coef != 0
        return {
            POLICY_LOSS: policy_loss,
            VALUE_LOSS: self.settings.vf_coef * value_loss,
            ENTROPY_LOSS: -minibatch.ent_coef * entropy.mean()
            if has_bonus
            else entropy.new_zeros(()),
        }

    def policy_loss(self, log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
        """Return the actor's loss on a minibatch: by default, PPO's clipped surrogate loss.

        Args:
            log_ratio: [batch], log pi(a|s) - log pi_old(a|s).
            advantage: [batch], scaled as `normalize.advantages` says.
            clip_range: The value of its schedule for this rollout, or infinity if clipping is off.
        """
        return clipped_surrogate_loss(log_ratio, advantage, clip_range)

    def value_loss(self, value: Tensor, target: Tensor, old_value: Tensor) -> Tensor:
        """Return the critic's loss on a minibatch: by default, the mean squared error.

        Args:
            value: [batch], the critic's current prediction.
            target: [batch], the return that the critic should predict.
            old_value: [batch], the critic's prediction when the advantages were last estimated.
        """
        return squared_error_loss(value, target)

    def configure_optimizers(self) -> Any:
        """Return an Adam optimiser for each actor and each critic.

        If an override also returns a learning-rate scheduler, it is stepped once for each rollout.
        """
        return make_optimizers(self, list(self.group_policies.values()), self.settings)

    def configure_extensions(self, context: ExtensionContext) -> list[Extension]:
        """Return the optional parts of the update. Append your own to those of `super()`.

        Args:
            context: The run's policies, settings and counters, for an extension to keep.
        """
        return built_in_extensions(context)

    # For a subclass or a callback

    @property
    def settings(self) -> Settings:
        """The run's settings, with the preset's choices. They are fixed once the module is made."""
        return self.live_run.settings

    @settings.setter
    def settings(self, _: Settings) -> None:
        raise PPOError("Settings are fixed once the module is made. Load it with other ones.")

    @property
    def group_policies(self) -> dict[str, Policy]:
        """The policy of each group of agents, by the group's name. A single agent is one group.

        A policy holds an `actor`, a `critic` and their normalisation statistics.
        """
        check_children(self._modules)
        names = self.live_run.multi_agent.groups if self.live_run.multi_agent else [SINGLE_AGENT]
        others = getattr(self, checks.MORE_POLICIES) if len(names) > 1 else ()
        return dict(zip(names, [self.policy, *others], strict=True))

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
        """The number of environment steps learned from so far, over all processes.

        Steps that only reset an environment are not counted.
        """
        return self.live_run.state.env_steps

    @functools.cached_property
    def envs(self) -> TrainingEnvs:
        """The training environments, which offer `call`, `get_attr` and `set_attr` during a fit."""
        return TrainingEnvs(self._rollout_source)

    def seeded(self) -> AbstractContextManager[None]:
        """Return a context in which new layers are initialised reproducibly from `seed`.

        The global random number generators are restored when it ends.
        """
        return seeded_globals(self.live_run.next_seed(), self.device)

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
        """Return the log-probabilities, entropies and values for given observations and actions.

        The networks run with gradients, on raw observations and the environment's own actions.

        Args:
            observations: A batch, as the environment gives them.
            actions: A batch, as the environment takes them.
            action_masks: As for `predict`.
            episode_starts: For a recurrent policy, the rows are consecutive steps, and this flags
                each one that starts an episode.
            agent: With several agents, the one who observed and acted.
            env_state: With a central critic, the state that goes with each observation.
        """
        policy_and_input = policy_input(self._agent_policy(agent), observations, env_state)
        return prediction.evaluate_actions(*policy_and_input, actions, action_masks, episode_starts)

    def fit_statistics(
        self, observations: Any, *, agent: Any = None, env_state: Any = None
    ) -> None:
        """Set the statistics that normalise observations from a batch of data.

        Training goes on updating them, unless `normalize.frozen` is set.

        Args:
            observations: A batch, as the environment gives them.
            agent: With several agents, one of the group whose statistics these are.
            env_state: With a central critic, the state that goes with each observation.
        """
        prediction.fit_statistics(*policy_input(self._agent_policy(agent), observations, env_state))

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
        """Return a valid action for an observation, and a recurrent policy's next hidden state.

        Args:
            observation: One observation or a batch, as the environment gives it.
            state: For a recurrent policy, the hidden state that the last call returned.
            episode_start: The hidden state is reset where this is true.
            deterministic: Take the most likely action instead of sampling one.
            action_masks: A flag for each category, true where it is allowed. A mask within the
                observation is found automatically. `True` allows every action.
            agent: With several agents, the one who is to act.
        """
        rng = None if deterministic else self._prediction_rng
        policy_and_input = policy_input(self._agent_policy(agent), observation)
        return prediction.predict(*policy_and_input, state, episode_start, action_masks, rng)

    def action_probabilities(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        action_masks: Any = None,
        *,
        agent: Any = None,
    ) -> Any:
        """Return the probability of each discrete action, in the layout of a flat action mask.

        Args:
            observation: One observation or a batch, as the environment gives it.
            state: For a recurrent policy, the hidden state that `predict` last returned.
            episode_start: The hidden state is reset where this is true.
            action_masks: As for `predict`.
            agent: With several agents, the one who is to act.
        """
        policy_and_input = policy_input(self._agent_policy(agent), observation)
        return prediction.action_probabilities(
            *policy_and_input, state, episode_start, action_masks
        )

    def predict_value(
        self, observation: Any, *, step: int = 0, agent: Any = None, env_state: Any = None
    ) -> Any:
        """Return the critic's value of an observation, in the environment's reward units.

        A recurrent critic starts from an empty hidden state.

        Args:
            observation: One observation or a batch, as the environment gives it.
            step: The steps that the episode has taken. With `update.time_aware`, the estimate is of
                the return from there to the time limit.
            agent: With several agents, the one whose return is meant.
            env_state: With a central critic, the state that goes with the observation.
        """
        controller = self._agent_policy(agent)
        group = list(self.group_policies.values()).index(controller.policy)
        scale = value_scale_at(
            integer(0).apply("step", step), self.live_run.state, group, self.settings
        )
        return scale * prediction.predict_value(*policy_input(controller, observation, env_state))

    def unfamiliar(self, observation: Any, *, agent: Any = None) -> list[str]:
        """Return the names of the features that are not finite, or far outside what training saw.

        The list is empty for a familiar observation. Only the features that the actor sees count.

        Args:
            observation: One observation, as the environment gives it. For a batch, the list names
                each feature that is unfamiliar in any row.
            agent: With several agents, the one who observed it.
        """
        return unfamiliar_features(*policy_input(self._agent_policy(agent), observation))

    def evaluate(
        self,
        n_episodes: int | None = None,
        seed: int | None = None,
        deterministic: bool | None = None,
        *,
        env: EnvLike | None = None,
        kwargs: Mapping[str, Any] | None = None,
        record: bool = False,
    ) -> Evaluation:
        """Run whole episodes with the current policy, and return their scores.

        With the default arguments, the episodes are those of an evaluation during training.

        Args:
            n_episodes: How many episodes to run; None is `evaluation.n_episodes`.
            seed: Decides the episodes' starts, and any sampling; None is the module's.
            deterministic: Take the most likely action; None is `evaluation.deterministic`.
            env: Another environment to run in, under the same `env_options`. It replaces
                `evaluation.env`, together with that one's `evaluation.kwargs`.
            kwargs: Keywords that override `env_options.kwargs`. They replace `evaluation.kwargs`.
            record: Keep every step in the result's `trajectories`, which `demonstrations` accepts.
        """
        policies, loop = list(self.group_policies.values()), TrainingLoop.running(self)
        rollout_source = loop.rollout_source if loop else None
        evaluator = PolicyEvaluator(self.live_run).moved_to(env, kwargs)
        how = n_episodes, seed, deterministic, rollout_source
        return evaluator.evaluate(policies, *how, record=record)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        agent: Any = None,
        probabilities: bool = False,
        unfamiliar: bool = False,
    ) -> None:
        """Write the deterministic policy, with its observation normalisation, as one file.

        The file is run first, and is refused if its actions differ from those of `predict`.

        Args:
            path: Its suffix chooses the format: `.onnx`, `.pt2`, `.py` for NumPy alone, or `.c`.
            agent: With several agents, the one whose policy it is.
            probabilities: Also output the discrete actions' probabilities. A `.py` file always can.
            unfamiliar: Also output a flag for an unfamiliar observation. A `.py` and a `.c` file
                always offer that check.
        """
        from ppo_lightning.export import export

        export(self._agent_policy(agent), Path(path), probabilities, unfamiliar, self.live_run)

    # Saving and loading

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. If a Trainer has fitted this module, training can resume from it.

        Args:
            path: The file, which is replaced only once the new one is complete.
        """
        checkpoints.save_module(self, path)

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
        """Load a module from a checkpoint, without making its environment.

        Args:
            checkpoint_path: A path, a URL that fsspec can open, or a binary file.
            map_location: The device to put the module on.
            allow_import: Code that the checkpoint names is imported only from these modules.
            strict: False allows weights that are missing, or that the class has no place for.
            weights_only: False allows Python objects in the file, which can run code.
            **overrides: Arguments of the module. They replace the stored ones.
        """
        load_options = map_location, allow_import, strict, weights_only
        return checkpoints.load_module(cls, checkpoint_path, *load_options, overrides)

    @classmethod
    def from_sb3(
        cls, path: str | os.PathLike[str], env: EnvLike, *, statistics: Any = None, **settings: Any
    ) -> Self:
        """Import a Stable-Baselines3 PPO model as a module that acts alike and can train further.

        The import needs no Stable-Baselines3, and runs none of the code that the files name.

        Args:
            path: The `.zip` that `PPO.save` or `MaskablePPO.save` wrote.
            env: The environment, as for `PPOModule`, without any `VecNormalize`.
            statistics: The path of the file that `VecNormalize.save` wrote, or a `VecNormalize`.
                False takes the weights alone.
            **settings: Arguments of the module. They replace those that the model trained with.
        """
        from ppo_lightning.sb3.importing import import_model

        return import_model(cls, path, env, statistics, settings)

    # Lightning's wiring

    def test_dataloader(self) -> list[int]:
        # Lightning wants something to loop over; the episodes come from `evaluate`.
        return [0]

    def test_step(self, batch: Any, batch_idx: int) -> None:
        private.set_logging_step(self.trainer, self.env_steps)
        evaluation = self.evaluate(seed=PolicyEvaluator(self.live_run).test_seed())
        self.log_dict(evaluation_metrics(evaluation), batch_size=1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.add_run(checkpoint, self, self.live_run)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint)
        if self.live_run.keep_presets_choices(checkpoint):
            self._make_policies()
        checkpoints.restore_run(checkpoint, self, self.live_run, self.group_policies)

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        # Our callbacks are attached here because no hook comes soon enough: by the first one,
        # Lightning has settled its limit on epochs and chosen the checkpoint to resume from.
        super(PPOModule, type(self)).trainer.__set__(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer):
            attach(trainer, self, self.live_run, PPOModule)

    def _make_policies(self) -> None:
        """Build each group's actor and critic, with initial weights that follow the seed."""
        with seeded_globals(one_seed(self.live_run.state.seed, RandomStream.WEIGHTS)):
            self.policy, *others = make_policies(self.live_run.layouts, self.settings)
        if others:
            self.add_module(checks.MORE_POLICIES, nn.ModuleList(others))

    def _only_policy(self) -> Policy:
        """Return the module's one policy, or raise if there are several groups of agents."""
        if len(names := list(self.group_policies)) > 1:
            raise PPOError(f"Each of {names} has its own networks: use group_policies[name].")
        return self.policy

    def _agent_policy(self, agent: Any) -> AgentPolicy:
        """Return the policy that controls `agent`, with what is needed to build its inputs."""
        if agent is None and self.live_run.multi_agent is None and len(self._modules) == 1:
            # The commonest case, in a tenth of the time.
            return AgentPolicy(cast(Policy, self._modules["policy"]))
        return agent_policy(agent, self.live_run.multi_agent, self.group_policies)

    def _rollout_source(self) -> RolloutSource:
        return TrainingLoop.of(self).rollout_source
