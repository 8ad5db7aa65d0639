# Give it after cifar100-superclasses: the recipe of from-scratch, a little longer, in a network that fits a CPU.
model:
  init_args:
    backbone: convnet
    norm: per_task
    norm_lr: 0.01
    fit_heads: true
    masks: true
    mask_lr: 0.03
    epochs: 2
    lr: 0.07
    schedule: constant
    retrain_epochs: 14
    retrain_lr: 0.07
    retrain_schedule: cosine
    prune_steps: 30
    statistics: false
trainer:
  limit_val_batches: 0
