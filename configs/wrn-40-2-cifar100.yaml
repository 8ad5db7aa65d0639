# The WRN-40-2 teacher of the published CIFAR-100 experiment, for wrn-16-2-cifar100.yaml.
seed_everything: 0
model:
  class_path: packlight.Classifier
  init_args:
    backbone: wrn-40-2
    epochs: 200
    clip_norm: 0
data:
  root: data
  batch_size: 128
  tasks:
    - {name: cifar100, source: cifar100}
trainer:
  default_root_dir: runs/wrn-40-2-cifar100
