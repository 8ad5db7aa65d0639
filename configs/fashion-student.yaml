# Fashion-MNIST from 20 images per class, taught by the run of fashion-teacher.yaml.
# With --model packlight.Classifier it is the student alone.
seed_everything: 0
model:
  class_path: packlight.VIDStudent
  init_args:
    teacher: runs/fashion-teacher/pack.safetensors
    backbone: convnet
    epochs: 100
data:
  root: data
  image_size: 28
  holdout: 0.05
  tasks:
    - {name: fashion, source: fashion_mnist, per_class: 20}
