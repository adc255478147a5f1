model:
  env: LunarLander-v3
  preset: null
  total_timesteps: 1_000_000
  n_envs: 8
  batch_size: 256
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.997
  gae_lambda: 0.98
  ent_coef: [0.01, 0.0]
