# A small sequence for measuring what recalibration does: see docs/measurements.md.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    epochs: 8
    retrain_epochs: 4
    norm: per_task
    prune_ratio: 0.75
data:
  root: data
  holdout: 0.2
  tasks:
    - {name: cifar10, source: cifar10, split: 2, per_class: 200}
