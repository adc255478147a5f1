model:
  env: Humanoid-v5
  total_timesteps: 1_000_000
  batch_size: 256
  n_epochs: 5
  learning_rate: [4.0e-4, 0.0]
  gae_lambda: 0.9
  network:
    hidden_sizes: [128, 128]
