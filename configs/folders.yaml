# A start for your own images: one entry a task, each ROOT/CLASS/* or ROOT/train/CLASS/*.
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
