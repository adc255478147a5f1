model:
  env: Swimmer-v5
  preset: null
  total_timesteps: 1_000_000
  n_steps: 1024
  batch_size: 256
  learning_rate: [6.0e-4, 0.0]
  gamma: 0.9999
  gae_lambda: 0.99
