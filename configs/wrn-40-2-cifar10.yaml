# The WRN-40-2 teacher of the published CIFAR-10 experiment, for wrn-16-1-cifar10.yaml.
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
    - {name: cifar10, source: cifar10}
trainer:
  default_root_dir: runs/wrn-40-2-cifar10
