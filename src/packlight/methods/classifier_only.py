"""A head for each task, on a backbone that does not change."""

from dataclasses import replace

from packlight.methods.fine_tune import FineTune
from packlight.training.schedule import Phase


class ClassifierOnly(FineTune):
    """Trains a head a task on a frozen backbone: a pretrained one, or else the first task's."""

    seals_tasks = True

    def plan(self) -> list[Phase]:
        phases = [replace(self.settings.whole_phase(task, 1.0), name="head") for task in self.tasks]
        if self.settings.from_scratch:
            phases[0] = replace(phases[0], name="train")
        return phases

    def unused_settings(self) -> dict[str, str]:
        unused = () if self.settings.from_scratch else ("norm_lr", "recalibrate")
        return super().unused_settings() | dict.fromkeys(unused, "ClassifierOnly trains only the heads")
