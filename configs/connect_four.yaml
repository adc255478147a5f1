model:
  env: pettingzoo.classic.connect_four_v3:env
  total_timesteps: 3_000_000
  n_envs: 32
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.95
  ent_coef: [0.05, 0.01]
  network:
    hidden_sizes: [128, 128]
    activation: relu
  agents:
    opponents: pool
