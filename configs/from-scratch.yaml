# The recommended recipe for a backbone that is not pretrained. Give it after a config of tasks, or with --data.tasks.
# Where nothing is pruned, as in a baseline or a full pack, add --model.schedule cosine.
model:
  class_path: packlight.PackNetTask
  init_args:
    pretrained: false
    norm: per_task
    norm_lr: 0.01
    fit_heads: true
    masks: true
    mask_lr: 0.03
    # Pruning starts early, and ends while the rate is still high.
    epochs: 2
    lr: 0.07
    schedule: constant
    retrain_epochs: 10
    retrain_lr: 0.07
    retrain_schedule: cosine
    prune_steps: 30
