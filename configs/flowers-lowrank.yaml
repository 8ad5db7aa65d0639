# Flowers-102 as a low-rank task on ResNet-50.
# docs/measurements.md has the result, and docs/data.md the layout under --data.root.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: resnet50.tv_in1k
    backbone_args: {stages: [2, 3]}
    rank: 5
    epochs: 2
    statistics: false
data:
  root: data
  batch_size: 16
  tasks:
    - {name: flowers, source: flowers102, root: flowers}
trainer:
  limit_val_batches: 0  # The test images are scored once, at the end.
