"""The cloning that comes before a run's first rollout."""

import copy
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from tqdm import tqdm

from ppo_lightning.algorithm.randomness import seeded_globals
from ppo_lightning.algorithm.seeds import Stream, generator, one_seed
from ppo_lightning.files.demonstrations import read_demonstrations
from ppo_lightning.learning.cloning import clone, standardize_like
from ppo_lightning.policy.policy import Policy
from ppo_lightning.run.live import LiveRun
from ppo_lightning.torch_private import tree_map_only


def clone_demonstrations(run: LiveRun, policy: Policy, trainer: Trainer) -> None:
    """The first process clones for all."""
    settings, state = run.settings, run.state

    def progress(steps: range) -> Iterator[int]:
        return iter(
            tqdm(steps, "Cloning", disable=not trainer.progress_bar_callback, mininterval=1)
        )

    def work() -> dict[str, Any] | None:
        if not trainer.is_global_zero:
            return None
        how = policy.layout, run.source, state.seed, settings.total_timesteps
        data = read_demonstrations(settings.demonstrations, *how)
        if settings.normalize.observations:
            standardize_like(policy, data.observations)
        with seeded_globals(one_seed(state.seed, Stream.CLONING), policy.device):
            rank_zero_info(clone(policy, data, generator(state.seed, Stream.CLONING, 0), progress))
        return tree_map_only(Tensor, Tensor.cpu, copy.deepcopy(policy.state_dict()))

    state.clone = dict(run.processes.together(work)[0] or {})
    policy.load_state_dict(state.clone)
    state.arrived_trained = True
