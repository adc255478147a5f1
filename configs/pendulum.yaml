model:
  env: Pendulum-v1
  total_timesteps: 100_000
  n_steps: 256
  learning_rate: [2.0e-3, 0.0]
  gamma: 0.95
