# The teacher of fashion-student.yaml.
seed_everything: 0
model:
  class_path: packlight.Classifier
  init_args:
    backbone: convnet
    epochs: 2
data:
  root: data
  image_size: 28
  holdout: 0.05
  tasks:
    - {name: fashion, source: fashion_mnist, per_class: 4000}
trainer:
  default_root_dir: runs/fashion-teacher
