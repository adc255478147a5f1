model:
  env: Ant-v5
  total_timesteps: 1_000_000
  preset: auto
  env_options:
    # As in Ant-v4. Contact forces would be 78 of 105 inputs.
    kwargs: {include_cfrc_ext_in_observation: false}
