model:
  env: Pendulum-v1
  total_timesteps: 100_000
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.98
  gae_lambda: 0.9
  network:
    log_std_init: 0.0
