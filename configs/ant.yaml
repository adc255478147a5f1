model:
  env: Ant-v5
  total_timesteps: 1_000_000
  batch_size: 256
  learning_rate: [6.0e-4, 0.0]
  gamma: 0.98
  gae_lambda: 0.8
  network:
    log_std_init: -1.2
  env_options:
    # As in Ant-v4. Contact forces would be 78 of 105 inputs.
    kwargs: {include_cfrc_ext_in_observation: false}
