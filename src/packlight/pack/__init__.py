"""Packs: what they hold, their seals, and their file format. Nothing here imports Lightning."""
