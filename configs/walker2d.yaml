model:
  env: Walker2d-v5
  total_timesteps: 1_000_000
  batch_size: 256
  learning_rate: [6.0e-4, 0.0]
  network:
    log_std_init: -0.7
