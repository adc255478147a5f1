model:
  env: Walker2d-v5
  total_timesteps: 1_000_000
  preset: auto
