# The PackNet paper: ImageNet, CUB, Cars and Flowers in DenseNet-121, with 50% of ImageNet's weights pruned.
# Add --config paper-75 for 75%. docs/data.md has the layouts under --data.root.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: torchvision.models.densenet121
    pretrained: true
    pretrained_head: true
    norm: frozen
    prune_ratio: [0.5, 0.75, 0.75, 0]
    optimizer_args: {momentum: 0.9, weight_decay: 0}
    clip_norm: 0
    epochs: 20
    lr: 1.0e-3
    schedule: step
    step_epochs: 10
    retrain_epochs: 10
    retrain_lr: 1.0e-4
    retrain_schedule: constant
    overrides:
      - {task: imagenet, phase: retrain, lr: 1.0e-3, schedule: step, step_epochs: 5}
      - {task: flowers, phase: retrain, epochs: 0}  # It is not pruned.
data:
  root: data
  image_size: 224
  resize: 256
  augment: [crop, flip]
  batch_size: 32
  tasks:
    - {name: imagenet, source: imagenet, root: imagenet}
    - {name: cub, source: cub200, root: cub, resize: 224, augment: [flip]}
    - {name: cars, source: stanford_cars, root: cars, resize: 224, augment: [flip]}
    - {name: flowers, source: flowers102, root: flowers}
