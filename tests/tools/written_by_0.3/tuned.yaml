model:
  env: CartPole-v1
  total_timesteps: 64
  n_envs: 1
  n_steps: 32
  engine: torch
  network:
    hidden_sizes:
    - 4
  evaluation:
    n_episodes: 2
  gamma: 0.95
  learning_rate:
  - 0.0027069920724441224
  - 0.0
