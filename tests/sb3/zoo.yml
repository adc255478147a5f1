# Entries in the form of the RL Zoo's ppo.yml.
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: 'CnnPolicy'
  n_envs: 2
  n_timesteps: !!float 5e6
  clip_range: lin_0.15

CartPole-v1: &small
  n_envs: 3
  n_timesteps: !!float 1e6
  policy: 'MlpPolicy'
  n_steps: 48
  gamma: 0.97
  ent_coef: 0.0
  learning_rate: lin_3e-4
  clip_range: lin_0.25

Acrobot-v1:
  <<: *small
  n_steps: 96
  normalize: true
  learning_rate: 2e-4
  policy_kwargs: "dict(
                    activation_fn=nn.ReLU,
                    net_arch=dict(pi=[32], vf=[48, 48])
                  )"

MountainCar-v0:
  <<: *small
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  env_wrapper:
    - gymnasium.wrappers.TimeLimit:
        max_episode_steps: 50
  policy_kwargs: "dict(net_arch=[dict(pi=[16], vf=[16])])"

FrozenLake-v1:
  <<: *small
  env_kwargs: {is_slippery: false}

Pendulum-v1:
  <<: *small
  use_sde: True
  sde_sample_freq: 8
  policy_kwargs: "dict(log_std_init=-3, ortho_init=False, activation_fn=nn.GELU)"

MountainCarContinuous-v0:
  <<: *small
  policy: MlpLstmPolicy
  env_wrapper: absent_package.wrappers.History
  callback: [absent_package.Callback]
  normalize: dict(norm_reward=False, clip_obs=3.0)
  policy_kwargs: "dict(log_std_init=-1, lstm_hidden_size=24)"
