model:
  env: MountainCar-v0
  total_timesteps: 1_000_000
  preset: auto
