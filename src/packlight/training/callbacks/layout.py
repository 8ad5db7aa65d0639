"""The memory layout of each phase."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from packlight.networks.compiling import TrainingPass
from packlight.training.optimizers import needs_contiguous
from packlight.training.part import Part
from packlight.training.schedule import Progress


class MemoryLayout(Part):
    """Keeps kernels and images channels-last, which is faster, in each phase whose optimiser allows it.

    A layout changes the last bits of a result, so one task's optimiser must not decide another's.
    """

    def __init__(
        self,
        wanted: bool,
        progress: Progress,
        parameters: Callable[[], Iterable[nn.Parameter]],
        run: TrainingPass,
    ) -> None:
        self._wanted, self._progress, self._parameters, self._run = wanted, progress, parameters, run
        self._layout: torch.memory_format | None = None
        self._arrange()

    def _arrange(self, *_: Any, **__: Any) -> None:
        self._run.channels_last = self._wanted and not needs_contiguous(self._progress.phase.optimizer)
        layout = torch.channels_last if self._run.channels_last else torch.contiguous_format
        for parameter in self._parameters() if layout != self._layout else ():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=layout)
        self._layout = layout

    on_task_start = on_phase_start = load = _arrange
