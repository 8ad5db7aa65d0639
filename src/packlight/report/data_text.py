"""What was found of each task's images, as text for a terminal."""

from typing import Any

from packlight.errors import listing
from packlight.report.text import printable
from packlight.targets import USUAL

_MOST_TASKS = 20


def as_text(tasks: dict[str, dict[str, Any]], most: int | None = _MOST_TASKS) -> str:
    """A few lines for each of the first `most` tasks, and every note once."""
    lines, said = [], set[str]()
    for number, (name, task) in enumerate(tasks.items()):
        notes = [note for note in task["notes"] if note not in said]
        said.update(notes)
        if most is None or number < most or notes:
            counts = ", ".join(f"{count:,} {split}" for split, count in task["counts"].items() if count)
            lines += [
                f"{name}: {task['layout']}",
                *([] if task["target"] == USUAL else [f"  target: {task['target']}"]),
                *(
                    [f"  {len(task['classes']):,} classes: {listing(task['classes'])}"]
                    if task["per_class"]
                    else []
                ),
                f"  images: {counts}",
                *(f"  note: {note}" for note in notes),
            ]
    if most is not None and len(tasks) > most:
        lines.append(f"There are {len(tasks):,} tasks. `packlight check` lists them all.")
    return "\n".join(map(printable, lines))
