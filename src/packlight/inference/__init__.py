"""Using a pack, in plain PyTorch: the network of a task, predictions, and export."""
