"""PackNet in plain PyTorch: who owns each weight, pruning, and holding weights as they are."""
