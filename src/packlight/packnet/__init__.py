"""PackNet in plain PyTorch: who owns each weight, pruning, masks, and the schedule of phases."""
