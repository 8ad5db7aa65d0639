# The PackNet paper's ResNet-50 without ImageNet: pruned by half on a few photos, two small tasks in place of CUB
# and Cars, and then Flowers-102 with the paper's share of the weights.
# docs/measurements.md has the result, and says how to get the images.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: resnet50.tv_in1k
    pretrained_task: {name: imagenet, images: data/photos/train}
    norm: frozen
    prune_ratio: [0.5, 0.75, 0.75, 0]
    epochs: 2
    retrain_epochs: 2
    overrides:
      - {task: flowers, phase: retrain, epochs: 0}  # It is not pruned.
    statistics: false
data:
  root: data
  batch_size: 16
  tasks:
    - {name: blood, root: blood}
    - {name: solar, root: solar}
    - {name: flowers, source: flowers102, root: flowers}
trainer:
  limit_val_batches: 0  # Flowers' test images are scored once, at the end.
