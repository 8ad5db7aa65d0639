"""One file for each method: PackNet, distillation, BatchNorm, plain training, and the baselines."""
