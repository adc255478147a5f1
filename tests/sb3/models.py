"""Stable-Baselines3's models, and its own answers to compare with."""

import torch
from stable_baselines3 import PPO


def saved(env, policy="MlpPolicy", algorithm=PPO, **arguments):
    """With weights far enough from their start that each of them matters."""
    model = algorithm(policy, env, seed=0, **arguments)
    for parameter in model.policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save("model.zip")
    return model


def values_of(model, observations):
    tensors, _ = model.policy.obs_to_tensor(observations)
    return model.policy.predict_values(tensors).detach().numpy().ravel()
