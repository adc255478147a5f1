# Another game: --model.env ALE/Breakout-v5
model:
  env: ALE/Pong-v5
  preset: null
  total_timesteps: 10_000_000
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 3
  learning_rate: [5.0e-4, 0.0]
  gae_lambda: 0.9
  ent_coef: 0.01
  env_options:
    # AtariPreprocessing skips the frames. No sticky actions, as in the published PPO scores.
    kwargs: {frameskip: 1, repeat_action_probability: 0.0}
    wrappers:
      - gymnasium.wrappers.AtariPreprocessing
      # Before ClipReward, so that the logged return is the unclipped score.
      - gymnasium.wrappers.RecordEpisodeStatistics
      - class_path: gymnasium.wrappers.ClipReward
        init_args: {min_reward: -1.0, max_reward: 1.0}
    frame_stack: 4
    episode_cutoff: 27_000
  network:
    hidden_sizes: []
    share_encoder: true
  update:
    recompute_advantages: false
  normalize:
    rewards: false
