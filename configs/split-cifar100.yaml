# CIFAR-100 as ten tasks of ten classes, in alphabetical order.
# --data.root holds the Python archive or train/ and test/ class folders; an empty one gets a download.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: convnet
    epochs: 8
    retrain_epochs: 4
    prune_ratio: null
    reserve: 0
    norm: frozen
data:
  root: data
  image_size: 32
  batch_size: 64
  tasks:
    - {name: cifar100, source: cifar100, split: 10}
