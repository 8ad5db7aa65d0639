"""Distillation in plain PyTorch: VID, the losses it is compared with, and taps on any network."""
