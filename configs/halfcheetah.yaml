model:
  env: HalfCheetah-v5
  total_timesteps: 1_000_000
  batch_size: 256
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.98
  gae_lambda: 0.92
  network:
    log_std_init: -1.0
