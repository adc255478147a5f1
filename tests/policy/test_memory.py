import numpy as np
import pytest
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from ppo_lightning import PPOError
from ppo_lightning.envs.spaces.observations import Observations
from tests.support.envs import Counter, Recall, cartpole
from tests.support.running import Spy, fit, learn, small

MEMORIES = pytest.mark.parametrize("memory", ["lstm", "gru"])


@MEMORIES
def test_a_cue_is_recalled_under_a_changing_mask(memory):
    # No episode fits within one rollout of two steps.
    module = learn(Recall, 5000, n_envs=64, n_steps=2, network={"memory": memory})
    assert module.evaluate(30).mean_return == 1

    env, state = Recall(), None
    for seed in range(6):
        (observation, info), done, start = env.reset(seed=seed), False, True
        while not done:
            action, state = module.predict(observation, state, start, True, info["action_mask"])
            (observation, reward, done, _, info), start = env.step(action), False
        assert reward == 1


def test_the_cue_needs_memory():
    assert learn(Recall, 5000).evaluate(100).mean_return < 0.7


@MEMORIES
def test_values_come_from_the_whole_episode_so_far_and_no_more(memory):
    """Rollouts of 3 steps cut episodes of 5, whose time limit bootstraps from a sixth state."""
    settings = {"n_steps": 3, "total_timesteps": 12, "n_epochs": 1, "gae_lambda": 0, "gamma": 0.5}
    raw = {"observations": False, "rewards": False}
    module = small(
        Counter(), Spy, learning_rate=0, normalize=raw, network={"memory": memory}, **settings
    )
    fit(module)

    seen = torch.arange(6.0).unsqueeze(1)
    remembered, _ = module.critic.memory.rnn(seen)
    values = module.critic(torch.cat([seen, remembered], 1)).flatten().detach()
    assert (
        module.policy.values(Observations(seen, ()), torch.zeros(6, module.policy.state_size))[5]
        != values[5]
    )
    found = torch.cat(module.estimates) + torch.cat(module.values)
    torch.testing.assert_close(found, (1 + 0.5 * values[1:]).repeat(3)[:12])


@MEMORIES
def test_stable_baselines3_evaluates_a_policy_with_memory(memory):
    module = learn("CartPole-v1", 256, network={"memory": memory})
    env = Monitor(cartpole())
    env.reset(seed=0)
    returns, lengths = evaluate_policy(module, env, 3, return_episode_rewards=True)
    assert returns == lengths and len(lengths) == 3


def test_predict_clears_the_state_at_an_episodes_start():
    module, seen = small(network={"memory": "gru"}), np.ones((2, 4))
    _, first = module.predict(seen)
    _, second = module.predict(seen, first, [True, False])
    assert (first == second).all(1).tolist() == [True, False]
    with pytest.raises(PPOError, match="state has shape"):
        module.predict(seen[0], first)
