model:
  env: mpe2.simple_spread_v4:parallel_env
  preset: null
  total_timesteps: 500_000
  n_envs: 8
  n_steps: 100
  batch_size: 240
  n_epochs: 5
  learning_rate: [1.5e-3, 0.0]
  gamma: 0.9
  gae_lambda: 0.8
  ent_coef: [0.02, 0.0]
  network:
    hidden_sizes: [128, 128]
    activation: relu
