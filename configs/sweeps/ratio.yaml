# The pruning-ratio study as a W&B sweep: wandb sweep configs/sweeps/ratio.yaml, then wandb agent ID.
project: packlight
method: grid
metric: {name: mean_top1, goal: maximize}
parameters:
  model.prune_ratio: {values: [0.5, 0.75, 0.9]}
  seed_everything: {values: [0, 1, 2]}
  data.root: {value: data}
program: packlight
command:
  - ${program}
  - fit
  - --config=study-cifar100
  - --config=wandb
  - ${args}
