model:
  env: HalfCheetah-v5
  total_timesteps: 1_000_000
