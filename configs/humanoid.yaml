model:
  env: Humanoid-v5
  total_timesteps: 1_000_000
  preset: auto
