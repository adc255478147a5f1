model:
  env: mpe2.simple_speaker_listener_v4:parallel_env
  preset: null
  total_timesteps: 300_000
  n_envs: 16
  n_steps: 100
  batch_size: 200
  learning_rate: [1.0e-3, 0.0]
  gamma: 0.9
  gae_lambda: 0.7
  # With a smaller entropy bonus, the speaker can converge on one message for two landmarks.
  ent_coef: [0.4, 0.25, 0.1, 0.0]
  agents:
    # The speaker observes only the goal, from which a local critic cannot predict the return.
    critic: central
