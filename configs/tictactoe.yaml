model:
  env: pettingzoo.classic.tictactoe_v3:env
  preset: null
  total_timesteps: 500_000
  n_envs: 16
  n_steps: 128
  batch_size: 256
  n_epochs: 5
  learning_rate: [1.0e-3, 0.0]
  ent_coef: [0.1, 0.05]
  network:
    hidden_sizes: [128, 128]
    activation: relu
  agents:
    opponents: pool
