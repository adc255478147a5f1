# The plain clipped PPO of the textbook, with every later refinement turned off.
model:
  env: Pendulum-v1
  preset: null
  total_timesteps: 500_000
  n_envs: 1
  n_steps: 2048  # at least this many: 11 episodes of 200 steps
  batch_size: null
  n_epochs: 10
  learning_rate: 3.0e-3
  gamma: 0.95
  gae_lambda: 1.0  # with no bootstrap, the target is the reward-to-go
  clip_range: 0.2
  ent_coef: 0.0
  vf_coef: 1.0
  max_grad_norm: null
  env_options:
    whole_episodes: true
  network:
    activation: relu
    log_std_init: -0.34657359027997264  # a variance of 0.5
    learn_std: false
    rescale_actions: false
  update:
    recompute_advantages: false
    bootstrap: false
  normalize:
    observations: false
    rewards: false
    advantages: false
