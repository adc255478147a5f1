"""Train with Stable-Baselines3, import the model, and train on. It takes a few minutes."""

import logging
import tempfile

import lightning
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from ppo_lightning import PPOModule

SHARED = {"n_steps": 256, "batch_size": 256, "learning_rate": 1e-3}
TASKS = {"CartPole-v1": (50_000, {}), "Pendulum-v1": (120_000, {"gamma": 0.95, "gae_lambda": 0.8})}

if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for env_id, (steps, settings) in TASKS.items():
        envs, statistics = make_vec_env(env_id, 8, seed=0), None
        if env_id == "Pendulum-v1":
            envs = statistics = VecNormalize(envs, gamma=settings["gamma"])
        model = PPO("MlpPolicy", envs, seed=0, **SHARED, **settings).learn(steps)
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := f"{folder}/model.zip")
            module = PPOModule.from_sb3(
                path, env_id, statistics=statistics, total_timesteps=50_000, seed=0
            )
        shape = 1000, *envs.observation_space.shape
        seen = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        theirs, _ = model.predict(
            statistics.normalize_obs(seen) if statistics else seen, deterministic=True
        )
        gap, before = abs(module.predict(seen)[0] - theirs).max(), module.evaluate(50).mean_return
        lightning.Trainer(accelerator="cpu", barebones=True).fit(module)
        after = module.evaluate(50).mean_return
        print(f"{env_id}: actions differ by {gap:.1e}; return {before:.1f}, and then {after:.1f}")
