# The first four tasks of Split CIFAR-100, at 50 images per class, on a shared ImageNet base.
# docs/measurements.md has the results.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: resnet18.a1_in1k
    pretrained: true
    norm: per_task
data:
  root: data
  image_size: 64
  tasks:
    - {name: cifar100, source: cifar100, split: 10, per_class: 50}
  order: [cifar100-1, cifar100-2, cifar100-3, cifar100-4]
