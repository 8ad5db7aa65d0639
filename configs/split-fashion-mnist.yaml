# Fashion-MNIST as five tasks of two classes.
# --data.root holds the four IDX files; an empty one gets a download.
seed_everything: 0
model:
  class_path: packlight.PackNetTask
  init_args:
    backbone: convnet
    epochs: 2
    retrain_epochs: 1
    reserve: 0
    norm: frozen
data:
  root: data
  image_size: 28
  batch_size: 64
  tasks:
    - {name: fashion, source: fashion_mnist, split: 5}
