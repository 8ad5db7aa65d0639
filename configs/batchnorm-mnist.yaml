# The first experiment of the BatchNorm paper: three layers of 100 sigmoids, batch 60, 50,000 steps.
# Run it with --model.layer reference and with --model.layer none.
# For Fashion-MNIST: --data.tasks '[{name: fashion, source: fashion_mnist}]'
seed_everything: 0
model:
  class_path: packlight.BNReference
  init_args:
    backbone: sigmoid_mlp
    layer: reference
    watch: [block3.norm]  # The input of the last layer of sigmoids.
    epochs: 50
    lr: 0.1
    schedule: constant
    optimizer_args: {momentum: 0, weight_decay: 0}
    clip_norm: 0
data:
  root: data
  image_size: 28
  batch_size: 60
  augment: []
  tasks:
    - {name: mnist, source: mnist}
