# An overlay that logs to Weights & Biases: packlight fit --config X.yaml --config configs/wandb.yaml
# Without an account, set WANDB_MODE=offline.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: packlight
