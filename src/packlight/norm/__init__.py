"""BatchNorm, and tools for the statistics of any network's normalisation layers."""

from packlight.norm.freeze import freeze_statistics, unfreeze_statistics

__all__ = ["freeze_statistics", "unfreeze_statistics"]
