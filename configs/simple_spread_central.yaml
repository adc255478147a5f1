model:
  env: mpe2.simple_spread_v4:parallel_env
  preset: null
  total_timesteps: 500_000
  n_envs: 8
  n_steps: 100
  batch_size: 240
  n_epochs: 5
  learning_rate: [1.5e-3, 0.0]
  # With four times the inputs, a central critic can overfit, so its targets need lower variance.
  gamma: 0.85
  gae_lambda: 0.5
  ent_coef: [0.02, 0.0]
  network:
    hidden_sizes: [128, 128]
    activation: relu
  agents:
    critic: central
