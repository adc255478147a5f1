model:
  env: Hopper-v5
  total_timesteps: 1_000_000
  batch_size: 256
  learning_rate: [5.0e-4, 0.0]
  ent_coef: 0.003
  network:
    hidden_sizes: [128, 128]
    activation: relu
    log_std_init: -0.3
