# WRN-40-2 to WRN-16-1 on CIFAR-10 with VID-I, a pair for each group of blocks. Run wrn-40-2-cifar10.yaml first.
# Networks and data are the published ones. The schedule and the weights are ours, and are not tuned.
# Add per_class to the task for the experiments with less data.
seed_everything: 0
model:
  class_path: packlight.VIDStudent
  init_args:
    teacher: runs/wrn-40-2-cifar10/pack.safetensors
    backbone: wrn-16-1
    epochs: 200
    losses: {vid: 10}
    mean_layers: 3
    mix: none
    pairs:
      - {teacher: group1, student: group1}
      - {teacher: group2, student: group2}
      - {teacher: group3, student: group3}
data:
  root: data
  batch_size: 64
  tasks:
    - {name: cifar10, source: cifar10}
