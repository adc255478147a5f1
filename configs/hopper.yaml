model:
  env: Hopper-v5
  total_timesteps: 1_000_000
  batch_size: 256
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.995
  gae_lambda: 0.97
  network:
    log_std_init: -0.3
