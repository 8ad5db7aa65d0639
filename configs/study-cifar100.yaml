# Three tasks of Split CIFAR-100, small enough for `packlight study` on a CPU.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    epochs: 8
    retrain_epochs: 4
    prune_ratio: [0.5, 0.75, 0.75]
    norm: frozen
data:
  root: data
  image_size: 16
  holdout: 0.2
  tasks:
    - {name: apple-bottle, source: cifar100, per_class: 150, classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
    - {name: bowl-cattle, source: cifar100, per_class: 150, classes: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]}
    - {name: chair-dinosaur, source: cifar100, per_class: 150, classes: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
trainer:
  check_val_every_n_epoch: 4
