# A starting point for your own images. Each task's root holds CLASS/* or train/CLASS/*.
# It trains from scratch. With `backbone: resnet18.a1_in1k` and an image_size of 64 or
# more, the tasks share that network, which is far more accurate: see docs/training.md.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: convnet
    norm: per_task
data:
  image_size: 32
  tasks:
    - {name: birds, root: data/birds}
    - {name: cars, root: data/cars}
trainer:
  default_root_dir: runs/birds-cars
