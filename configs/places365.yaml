# The plain classifier recipe on Places365. docs/data.md has the layouts that --data.root may hold.
# The batch of 256 is for one device: divide it by --trainer.devices.
# Any backbone works. --model.backbone_args '{output_stride: 16}' gives ResNet-50 a 14x14 last map.
seed_everything: 0
model:
  class_path: packlight.Classifier
  init_args:
    backbone: resnet50
    pretrained: false
    epochs: 90
    lr: 0.1
    schedule: step
    step_epochs: 30
    optimizer_args: {momentum: 0.9, weight_decay: 1.0e-4}
    clip_norm: 0
data:
  root: data/places365
  image_size: 224
  resize: 256
  keep_aspect: true
  augment: [resized_crop, flip]
  batch_size: 256
  tasks:
    - {name: places365, source: places365}
