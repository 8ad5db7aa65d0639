# Transfer: CIFAR-10 from 100 images per class, taught by an ImageNet ResNet-18 that runs at twice the size.
# With --model packlight.Classifier it is the student alone.
seed_everything: 0
model:
  class_path: packlight.VIDStudent
  init_args:
    teacher: resnet18.a1_in1k
    teacher_size: 64
    backbone: convnet
    backbone_args: {widths: [16, 32, 64, 128]}
    epochs: 100
data:
  root: data
  holdout: 0.1
  tasks:
    - {name: cifar10, source: cifar10, per_class: 100}
trainer:
  check_val_every_n_epoch: 50
