model:
  env: Pendulum-v1
  preset: null
  total_timesteps: 100_000
  n_steps: 256
  batch_size: 128
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.96
  gae_lambda: 0.8
  network:
    activation: relu
    log_std_init: 0.0
