# The teacher of cifar10-student.yaml and cifar10-mlp.yaml.
# A tenth of the training images is held out, so that students can be tuned on images that it has not seen.
seed_everything: 0
model:
  class_path: packlight.Classifier
  init_args:
    backbone: convnet
    epochs: 20
data:
  root: data
  holdout: 0.1
  tasks:
    - {name: cifar10, source: cifar10}
trainer:
  default_root_dir: runs/cifar10-teacher
