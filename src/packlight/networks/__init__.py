"""Backbones and heads, in plain PyTorch."""
