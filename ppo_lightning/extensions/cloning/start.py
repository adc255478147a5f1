"""Runs behaviour cloning before the first rollout, and decides how far to rely on the clone."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from tqdm import tqdm

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import RandomStream, generator, one_seed
from ppo_lightning.extensions.cloning.demonstrations import read_demonstrations
from ppo_lightning.extensions.cloning.fitting import clone, standardize_like
from ppo_lightning.extensions.cloning.teachers import FunctionTeacher, checkpoint_of, is_teacher
from ppo_lightning.extensions.cloning.trial import EPISODES, CloneTrial
from ppo_lightning.policy.distributions import ActionHead
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.dataset import RolloutSource
from ppo_lightning.run.live import LiveRun
from ppo_lightning.settings.logged_steps import LoggedSteps
from ppo_lightning.torch_private import tree_map_only
from ppo_lightning.update.extension import CLONE_PENALTY, TEACHER

# If the run relies on the clone, its observation statistics count as this many times
# `total_timesteps` samples, so that they drift no faster than the actor can follow.
_WEIGHT_OF_STATISTICS = 4
# A clone clearly helps if it gains this many standard deviations of the earlier policy's returns.
_CLEAR_GAIN = 0.5
# A clone tolerates the initial action noise if it keeps this share of its gain under that noise.
_LEFT_UNDER_NOISE = 0.25


class _CloneDecision(NamedTuple):
    """The outcome of cloning, which the first process shares with the others.

    Attributes:
        weights: The clone's state dict, or None if the clone is discarded.
        explores: Whether the run explores as it would without demonstrations.
    """

    weights: dict[str, Any] | None
    explores: bool


def clone_demonstrations(
    run: LiveRun, policy: Policy, trainer: Trainer, rollout_source: RolloutSource
) -> None:
    """Clone the demonstrations into `policy`, and set the run up by how well the clone does.

    A clone that does not help is discarded. Otherwise the run starts from it. A function then goes
    on to label the student's states, and logged steps hold it near the clone by `CloneKLPenalty`.
    A trained policy, or a function in a batch of environments, labels from the start instead.
    """
    given, features = run.settings.demonstrations, run.state.features
    if is_teacher(given):
        features[TEACHER] = {"checkpoint": checkpoint_of(given)}
        return
    can_label = not isinstance(given, str | LoggedSteps) and FunctionTeacher.can_serve(
        policy.layout, run.settings
    )
    if can_label and run.source.probe().batch_size:
        features[TEACHER] = {}
        return

    def work() -> _CloneDecision | None:
        # The first process clones for all.
        if not trainer.is_global_zero:
            return None
        with seeded_globals(one_seed(run.state.seed, RandomStream.CLONING), policy.device):
            return _clone_and_try(run, copy.deepcopy(policy), trainer, rollout_source)

    start = run.processes.together(work)[0]
    assert start is not None
    run.state.unasked_steps = run.processes.broadcast(run.state.unasked_steps)
    if start.weights:
        policy.load_state_dict(start.weights)
        run.state.arrived_trained = True
    if start.explores:
        _explore_as_from_scratch(run, policy)
    if start.weights and can_label:
        features[TEACHER] = {}
    elif start.weights and not start.explores:
        features[CLONE_PENALTY] = {"weights": start.weights}


def _explore_as_from_scratch(run: LiveRun, policy: Policy) -> None:
    """Restore the exploration settings that the run would have had without demonstrations.

    The preset chose more cautious ones, to suit a policy that starts from behaviour cloning.
    """
    run.settings = policy.settings = run.settings.changed(run.choices_from_scratch)
    network = run.settings.network
    if "network.censor_actions" in run.choices_from_scratch:
        policy.head = ActionHead(policy.layout.actions, network).to(policy.device)
    if "network.log_std_init" in run.choices_from_scratch:
        policy.actor.log_std.detach().fill_(network.log_std_init)


def _clone_and_try(
    run: LiveRun, policy: Policy, trainer: Trainer, rollout_source: RolloutSource
) -> _CloneDecision:
    """Clone the demonstrations, compare returns before and after, and decide how to go on."""
    settings, seed, budget = run.settings, run.state.seed, run.settings.total_timesteps
    how = policy.layout, run.source, rollout_source.restarts, seed, budget
    data, original = read_demonstrations(settings.demonstrations, *how), copy.deepcopy(policy)
    clone_log_std, initial_log_std = policy.actor.log_std.detach(), original.actor.log_std.detach()

    def progress(steps: range) -> Iterator[int]:
        return iter(
            tqdm(steps, "Cloning", disable=not trainer.progress_bar_callback, mininterval=1)
        )

    def run_trial(candidate: Policy, log_std: Tensor) -> CloneTrial:
        trial = CloneTrial(
            candidate,
            log_std,
            rollout_source.lend(),
            one_seed(seed, RandomStream.CLONING, 3),
            budget,
        )
        run.state.unasked_steps["trials"] = run.state.unasked_steps.get("trials", 0) + trial.steps
        return trial

    def clone_and_run_trial() -> CloneTrial:
        policy.actor.load_state_dict(original.actor.state_dict())
        rank_zero_info(clone(policy, data, generator(seed, RandomStream.CLONING, 0), progress))
        return run_trial(policy, clone_log_std)

    sets_statistics = not policy.observation_statistics.moments.samples
    if settings.normalize.observations:
        standardize_like(policy, data.observations)
    trial = clone_and_run_trial()
    if is_narrow := sets_statistics and trial.widen_statistics():
        rank_zero_info(
            "The environment's observations range far wider than the demonstrations', so they are "
            "cloned again under its statistics."
        )
        trial = clone_and_run_trial()
    # Without whole episodes to compare, or with constraints, the return cannot judge a clone.
    explores = is_narrow
    ours = None if settings.constraints else trial.returns
    if ours is not None and (theirs := run_trial(original, clone_log_std).returns) is not None:
        gain = (ours - theirs).mean()
        rank_zero_info(
            f"In {EPISODES} episodes, the clone's mean return is {ours.mean():.4g}, against "
            f"{theirs.mean():.4g} before cloning." + " The run starts without it." * bool(gain <= 0)
        )
        if gain <= 0:
            return _CloneDecision(None, explores=True)
        explores = bool(gain < _CLEAR_GAIN * theirs.std())
        if not explores and len(clone_log_std):
            # Little noise makes for slow learning, so it is only for a clone that needs it.
            ours, theirs = (run_trial(one, initial_log_std).returns for one in (policy, original))
            if ours is not None and theirs is not None:
                explores = (ours - theirs).mean() > _LEFT_UNDER_NOISE * gain
    if explores:
        clone_log_std.copy_(initial_log_std)
    elif sets_statistics:
        for one in policy.all_statistics:
            if one.moments.samples:
                one.assign(one.moments._replace(samples=_WEIGHT_OF_STATISTICS * budget))
    return _CloneDecision(tree_map_only(Tensor, Tensor.cpu, dict(policy.state_dict())), explores)
