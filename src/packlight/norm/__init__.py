"""BatchNorm step by step, and tools for the BatchNorm layers of any network."""

from packlight.norm.fold import fold_batchnorm
from packlight.norm.freeze import freeze_statistics, unfreeze_statistics
from packlight.norm.recalibration import recalibrate
from packlight.norm.reference import ReferenceBatchNorm, use_reference_layers
from packlight.norm.steps import Steps, batch_norm_backward, batch_norm_steps

__all__ = [
    "ReferenceBatchNorm",
    "Steps",
    "batch_norm_backward",
    "batch_norm_steps",
    "fold_batchnorm",
    "freeze_statistics",
    "recalibrate",
    "unfreeze_statistics",
    "use_reference_layers",
]
