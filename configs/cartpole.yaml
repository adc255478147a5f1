model:
  env: CartPole-v1
  total_timesteps: 100_000
