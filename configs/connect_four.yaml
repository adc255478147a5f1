model:
  env: pettingzoo.classic.connect_four_v3:env
  preset: null
  total_timesteps: 3_000_000
  n_envs: 32
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.9
  ent_coef: [0.08, 0.02]
  network:
    hidden_sizes: [256, 256]
    activation: relu
  normalize:
    # The cells are binary, and standardising would amplify those that are seldom filled.
    observations: false
  agents:
    opponents: pool
