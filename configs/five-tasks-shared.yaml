# ResNet-18 is pruned by half on a few photos, and five small tasks share out the freed weights.
# docs/measurements.md has the result, and says how to get the images.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: resnet18.a1_in1k
    pretrained_task: {name: imagenet, images: data/photos/train}
data:
  root: data
  image_size: 64
  tasks:
    - {name: signs, root: signs}
    - {name: brains, root: brains}
    - {name: tiles, root: tiles}
    - {name: blood, root: blood}
    - {name: solar, root: solar}
