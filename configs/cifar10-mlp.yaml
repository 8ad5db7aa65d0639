# CNN to MLP: CIFAR-10 from 100 images per class, taught by the run of cifar10-teacher.yaml.
# With --model packlight.Classifier it is the student alone.
seed_everything: 0
model:
  class_path: packlight.VIDStudent
  init_args:
    teacher: runs/cifar10-teacher/pack.safetensors
    backbone: mlp
    backbone_args: {hidden: 512}
    epochs: 100
data:
  root: data
  holdout: 0.1
  tasks:
    - {name: cifar10, source: cifar10, per_class: 100}
trainer:
  check_val_every_n_epoch: 50
