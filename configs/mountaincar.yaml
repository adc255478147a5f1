model:
  env: MountainCar-v0
  total_timesteps: 1_000_000
  n_envs: 32
  n_steps: 64
  batch_size: 256
  learning_rate: [2.0e-3, 0.0]
  gae_lambda: 0.98
  ent_coef: [0.01, 0.0]
