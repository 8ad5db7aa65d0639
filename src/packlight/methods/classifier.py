"""Plain training of one task."""

from packlight.errors import listing, require
from packlight.training.module import TaskModule
from packlight.training.schedule import Phase


class Classifier(TaskModule):
    """Trains one task in the usual way, to a one-task pack: a teacher, a baseline, or a pack's start."""

    keeps_best = describes_tasks = True

    def plan(self) -> list[Phase]:
        require(
            len(self.tasks) == 1,
            f"{type(self).__name__} trains one task, and data.tasks has {listing(self.tasks)}. "
            "List one, or use packlight.PackNetTask.",
        )
        return super().plan()
