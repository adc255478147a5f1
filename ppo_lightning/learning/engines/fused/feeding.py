"""Settings, buffers and tensors as the kernels take them."""

import itertools
import math

import numpy as np

from ppo_lightning.algorithm.schedules import Coefficients
from ppo_lightning.envs.steps import Steps
from ppo_lightning.learning.engines.fused import acting, update
from ppo_lightning.learning.engines.fused.heads import Head
from ppo_lightning.learning.engines.fused.layers.base import Weight
from ppo_lightning.learning.engines.fused.mlp import Mlp
from ppo_lightning.learning.engines.fused.pointers import Box, box
from ppo_lightning.learning.engines.fused.steps import Work
from ppo_lightning.learning.measures import KL_MARGIN
from ppo_lightning.learning.objective import Batch, Targets
from ppo_lightning.policy.policy import Policy
from ppo_lightning.rollout.minibatches import Minibatches
from ppo_lightning.settings.options import Settings


def head_for(policy: Policy, log_std: Weight, samples: int) -> Head:
    """For up to that many samples at a time."""
    starts = np.array([0, *itertools.accumulate(policy.layout.actions.segments)])
    return Head(starts, *log_std, np.zeros((4, samples), np.float32))


def acting_work(
    policy: Policy, actor: Mlp | None, log_std: Weight, steps: Steps, noise: np.ndarray
) -> acting.Work:
    observations = steps.layout.observations
    # The arrays of a tensor environment on the CPU are viewed, not copied.
    return acting.Work(
        actor,
        head_for(policy, log_std, steps.n_envs),
        np.array([observations.low, observations.high]),
        policy.observation_statistics.transform,
        steps.layout.actions.mapping,
        np.asarray(steps.observations.features),
        np.asarray(steps.masks),
        steps.idle,
        noise,
        np.asarray(steps.actions),
        np.asarray(steps.commands),
        np.asarray(steps.log_probs),
        np.zeros((steps.n_envs, observations.width), np.float32),
        np.arange(len(steps.actions)),
    )


def samples_of(batch: Batch, targets: Targets) -> update.Samples:
    rollout = batch.rollout
    return update.Samples(
        batch.inputs.features.numpy(),
        np.zeros((0, 0), bool) if rollout.masks is None else rollout.masks.numpy(),
        rollout.actions.numpy(),
        rollout.log_probs.numpy(),
        targets.advantages.numpy(),
        targets.returns.numpy(),
    )


def objective_of(settings: Settings, coefficients: Coefficients) -> update.Objective:
    return update.Objective(
        np.float32(coefficients.clip_range),
        np.float32(coefficients.ent_coef),
        np.float32(settings.vf_coef),
        np.float32(settings.max_grad_norm or math.inf),
        np.float32(KL_MARGIN * (settings.target_kl or math.inf)),
        settings.normalize.advantages,
    )


def minibatch_work(
    policy: Policy,
    log_std: Weight,
    samples: update.Samples,
    objective: update.Objective,
    adams: tuple[update.Adam, update.Adam],
    minibatches: Minibatches,
) -> Box:
    largest = int(np.diff(minibatches.bounds).max())
    outputs, derivatives = np.zeros((2, largest * policy.head.width), np.float32)
    head = head_for(policy, log_std, largest)
    return box(Work(head, samples, objective, *adams, outputs, derivatives))
