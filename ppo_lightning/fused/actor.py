"""The fused engine's actor, which a forked worker can take along."""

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
    """Each of the run's environments keeps its column wherever it acts, and so rounds the same.

    `inputs` has a row for each. One that is not due is computed too, so it must stay a valid input.
    """

    assembly: ProgramBuilder
    head: HeadArrays
    transform: np.ndarray
    noise: np.ndarray
    inputs: np.ndarray

    def at_work_in(self, steps: RolloutBuffer) -> ActionChooser:
        layout, program = steps.layout, self.assembly.program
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
        grid = self.noise.reshape(-1, len(self.inputs), self.noise.shape[1])
        noise = np.ascontiguousarray(grid[:, envs.start : envs.stop]).reshape(-1, grid.shape[2])
        return self._replace(noise=noise).at_work_in
