# Add to any other config: ppo-lightning fit --config configs/cartpole.yaml --config configs/wandb.yaml
# Leave `settings` out of init_args: the parser would fill in mode=online, overriding WANDB_MODE.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: ppo-lightning
