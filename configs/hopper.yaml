model:
  env: Hopper-v5
  total_timesteps: 1_000_000
  batch_size: 128
  # With 0.99, some seeds converge on running fast and falling.
  gamma: 0.995
  network:
    hidden_sizes: [128, 128]
    activation: relu
    log_std_init: -0.3
