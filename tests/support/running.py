"""Short runs, and ways to look inside them."""

import csv
from pathlib import Path

import lightning
import torch
from torch.utils._pytree import tree_flatten_with_path

from ppo_lightning import PPOModule
from ppo_lightning.run.evaluator import PolicyEvaluator

ROOT = Path(__file__).parents[2]
SMALL = {
    "total_timesteps": 128,
    "n_steps": 32,
    "batch_size": 32,
    "n_epochs": 2,
    "seed": 0,
    "preset": None,
}
# Enough for a task of one or two steps.
QUICK = {"n_envs": 16, "n_steps": 16, "batch_size": 128, "n_epochs": 4}
QUICK |= {"learning_rate": [5e-3, 0], "gamma": 0.9}


def small(env="CartPole-v1", cls=PPOModule, **settings):
    return cls(env, **SMALL | settings)


def trainer(*callbacks, **options):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(callbacks=list(callbacks), **quiet | options)


def fit(module, *callbacks, ckpt_path=None, **options):
    trainer(*callbacks, **options).fit(module, ckpt_path=ckpt_path)
    return module


def learn(env, steps, *callbacks, **settings):
    return fit(small(env, **QUICK | {"total_timesteps": steps} | settings), *callbacks)


def fit_and_save(module, folder, *callbacks, **options):
    """The path of the run's `last.ckpt`."""
    fit(module, *callbacks, enable_checkpointing=True, default_root_dir=folder, **options)
    return Path(module.trainer.checkpoint_callback.last_model_path)


def save(module, path="saved.ckpt"):
    module.trainer.save_checkpoint(path)
    return path


class Watch(lightning.Callback):
    """Keeps each rollout, and the metrics after its update."""

    def __init__(self):
        self.rollouts, self.metrics = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rollouts.append(batch)
        self.metrics.append({key: float(value) for key, value in trainer.callback_metrics.items()})

    def series(self, key):
        return [row[key] for row in self.metrics]


class Spy(PPOModule):
    """Keeps each estimate of the advantages, and the values that it came from."""

    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.estimates, self.values = [], []

    def advantages(self, rollout, rewards, values, next_values):
        self.values.append(values)
        self.estimates.append(super().advantages(rollout, rewards, values, next_values))
        return self.estimates[-1]


def watch(module, *callbacks, **options):
    fit(module, watcher := Watch(), *callbacks, **options)
    return watcher


def as_tested(module, n_episodes=None):
    """An evaluation on the episodes that `test` plays."""
    return module.evaluate(n_episodes, seed=PolicyEvaluator(module.live_run).test_seed())


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def run_state(path):
    """All of a checkpoint that an exact resume must reproduce, by name."""
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["ppo_lightning"]["run"]["seconds"]
    for optimizer in checkpoint["optimizer_states"]:
        # The schedule sets it anew before each rollout.
        del optimizer["param_groups"][0]["lr"]
    kept = {key: checkpoint[key] for key in ("state_dict", "optimizer_states", "global_step")}
    leaves, _ = tree_flatten_with_path(kept | {"run": checkpoint["ppo_lightning"]["run"]})
    return {str(name): leaf.tolist() if torch.is_tensor(leaf) else leaf for name, leaf in leaves}


def differences(path, other_path):
    ours, theirs = run_state(path), run_state(other_path)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def read_rows(path):
    with Path(path).open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
