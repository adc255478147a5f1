model:
  env: HalfCheetah-v5
  preset: null
  total_timesteps: 1_000_000
  batch_size: 256
  learning_rate: [4.0e-4, 0.0]
  gamma: 0.98
  gae_lambda: 0.92
  ent_coef: 0.004
  network:
    hidden_sizes: [128, 128]
    activation: relu
    log_std_init: -0.7
