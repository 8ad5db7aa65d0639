# An overlay for the paper's four-task configs, which prunes 75% of ImageNet's weights.
model:
  init_args:
    prune_ratio: [0.75, 0.75, 0.75, 0]
