# From the repository's root: wandb sweep configs/sweep.yaml, then wandb agent SWEEP_ID on each core.
# A parameter's name is a flag of `ppo-lightning fit`.
program: ppo-lightning
method: bayes
metric: {name: eval/mean_reward, goal: maximize}
parameters:
  model.learning_rate: {values: [[1.0e-4, 0.0], [3.0e-4, 0.0], [1.0e-3, 0.0]]}
  model.gamma: {values: [0.98, 0.99, 0.995, 0.999]}
  model.gae_lambda: {min: 0.9, max: 1.0}
  model.batch_size: {values: [64, 128, 256]}
  model.ent_coef: {distribution: log_uniform_values, min: 1.0e-5, max: 1.0e-2}
  model.network.log_std_init: {min: -1.5, max: 0.0}
command:
  - ${env}
  - ${program}
  - fit
  - --config=configs/pendulum.yaml
  - --config=configs/wandb.yaml
  - --model.evaluation.every=50_000
  - --model.evaluation.video=false
  - ${args}
