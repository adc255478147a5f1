model:
  env: BipedalWalker-v3
  preset: null
  total_timesteps: 5_000_000
  n_envs: 16
  batch_size: 256
  learning_rate: [6.0e-4, 0.0]
  gamma: 0.995
  network:
    log_std_init: -0.7
  env_options:
    # Only for speed. With sync, it runs Gymnasium's own, which needs the box2d extra.
    vectorization: envpool
