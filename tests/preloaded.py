"""Imported once by the process that `support.start` forks from."""

import gc

import sklearn.datasets  # noqa: F401
import support  # noqa: F401
import timm  # noqa: F401
import wandb  # noqa: F401

import packlight.cli.training  # noqa: F401

gc.freeze()
