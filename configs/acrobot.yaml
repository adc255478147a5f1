model:
  env: Acrobot-v1
  preset: null
  total_timesteps: 1_000_000
  n_envs: 16
  n_steps: 256
  batch_size: 256
  learning_rate: [1.0e-3, 0.0]
