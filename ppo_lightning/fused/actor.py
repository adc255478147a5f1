"""Chooses actions with the fused engine's kernels, in the main process or in a forked worker."""

from collections.abc import Callable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ppo_lightning.envs.stepping.buffer import ActionChooser, RolloutBuffer
from ppo_lightning.fused.graph.assembly import ProgramBuilder
from ppo_lightning.fused.kernels import acting
from ppo_lightning.fused.kernels.heads import HeadArrays
from ppo_lightning.fused.kernels.jit import bound
from ppo_lightning.fused.kernels.pointers import box


class KernelActor(NamedTuple):
    """Samples a rollout's actions by running the actor network in compiled kernels.

    Each of the run's environments keeps the same column of the batch in whichever process it acts,
    so its results round the same way. `inputs` has a row for each environment. A row is computed
    even when its environment needs no action, so it must always hold a valid input.
    """

    builder: ProgramBuilder
    head: HeadArrays
    transform: np.ndarray
    noise: np.ndarray
    inputs: np.ndarray

    def chooser_for(self, steps: RolloutBuffer) -> ActionChooser:
        """Return an `ActionChooser` that samples actions into the rollout buffer `steps`.

        It reads the observations from the same buffer.
        """
        layout, program = steps.layout, self.builder.program
        inputs, stop = self.inputs, self.inputs.shape[1] - 2 * len(layout.observations.sets)
        # The arrays of a tensor environment on the CPU are viewed, not copied.
        images = [np.asarray(image).reshape(len(image), -1) for image in steps.observations.images]
        own, rows = slice(steps.first_env, steps.first_env + steps.n_envs), np.full(len(inputs), -1)
        pixels = inputs[own, stop - sum(image.shape[1] for image in images) : stop]
        work = acting.ActingWorkspace(
            program,
            self.head,
            np.array([layout.observations.low, layout.observations.high]),
            self.transform,
            layout.actions.mapping,
            np.asarray(steps.observations.features),
            np.asarray(steps.masks),
            np.asarray(steps.states),
            steps.first,
            np.asarray(steps.actions),
            np.asarray(steps.env_actions),
            np.asarray(steps.log_probs),
            self.noise,
            steps.first_env,
            steps.n_envs,
            rows,
            inputs,
            acting.tile_for(program.capacity, layout.actions.n_logits, layout.actions.width),
            np.arange(len(inputs)),
        )
        act, tiles = bound(acting.act, box(work), 0, 0), range(0, len(inputs), program.capacity)

        def choose(when: int | np.ndarray) -> bool:
            if images:
                shown, _ = steps.rows_at(when)
                np.concatenate([image[shown] for image in images], 1, out=pixels)
            if not isinstance(when, int):
                rows[own] = np.where(when >= 0, when * steps.n_envs + np.arange(steps.n_envs), -1)
                when = -1
            return all(map(act, tiles, repeat(when)))

        return ActionChooser(choose, portable=self._for_a_worker)

    def _for_a_worker(self, envs: range) -> Callable[[RolloutBuffer], ActionChooser]:
        """Return a function with which a worker process builds its own action sampler for `envs`.

        The function carries only those environments' share of the sampling noise.
        """
        grid = self.noise.reshape(-1, len(self.inputs), self.noise.shape[1])
        noise = np.ascontiguousarray(grid[:, envs.start : envs.stop]).reshape(-1, grid.shape[2])
        return self._replace(noise=noise).chooser_for
