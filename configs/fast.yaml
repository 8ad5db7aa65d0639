# For little time: a few steps on ConvNeXt-Tiny, in place of the default base. Give it with paths, or with --data.tasks.
model:
  init_args:
    backbone: convnext_tiny.fb_in22k
    backbone_args: {stages: [1, 2, 3]}
    steps: 32
    lowrank_lr: 0.08
    norm_lr: 0.006
data:
  image_size: 96
