# The PackNet paper: Places365 added to a VGG-16 with 75% of ImageNet's weights pruned.
# docs/data.md has the layouts under --data.root.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: torchvision.models.vgg16
    pretrained: true
    pretrained_head: true
    norm: frozen
    prune_ratio: [0.75, 0]
    optimizer_args: {momentum: 0.9, weight_decay: 0}
    clip_norm: 0
    epochs: 10
    lr: 1.0e-3
    schedule: step
    step_epochs: 5
    retrain_epochs: 10
    retrain_lr: 1.0e-4
    retrain_schedule: constant
    overrides:
      - {task: imagenet, phase: retrain, lr: 1.0e-3, schedule: step, step_epochs: 5}
      - {task: places365, phase: retrain, epochs: 0}  # It is not pruned.
data:
  root: data
  image_size: 224
  resize: 256
  augment: [crop, flip]
  batch_size: 32
  tasks:
    - {name: imagenet, source: imagenet, root: imagenet}
    - {name: places365, source: places365, root: places365}
