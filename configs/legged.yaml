# rsl_rl's usual recipe for a legged robot in 4,096 environments. Name yours with --model.env.
model:
  preset: null
  total_timesteps: 150_000_000
  n_steps: 24
  batch_size: 24_576
  n_epochs: 5
  learning_rate: 1.0e-3
  gamma: 0.99
  gae_lambda: 0.95
  ent_coef: 0.01
  vf_coef: 1.0
  max_grad_norm: 1.0
  # The rate is steered to half of this, which is rsl_rl's desired_kl of 0.01.
  target_kl: 0.02
  network:
    hidden_sizes: [512, 256, 128]
    activation: elu
    log_std_init: 0.0
  update:
    fit_actor_rate: true
    recompute_advantages: false
