"""Measures accuracy at boundaries, and writes the pack, the results and the metrics."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from packlight.pack.format import save_pack
from packlight.packnet.ownership import count_by_owner
from packlight.report import run_files
from packlight.report.record import accuracy_results, weight_totals
from packlight.training.callbacks.boundaries import BoundaryCallback
from packlight.training.callbacks.curves import log_by_task

if TYPE_CHECKING:
    from packlight.training.module import TaskModule


class Results(BoundaryCallback):
    """Keeps the run's files up to date, so that a run stopped at any point leaves its finished tasks."""

    def __init__(self) -> None:
        self._clock = time.perf_counter()

    def on_train_start(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def on_task_end(self, module: TaskModule, task: str) -> None:
        record, finished, ended = module.record, module.finished_tasks(), list(module.phase.tasks)
        # A task whose seal holds has the accuracy that it had. Measuring it again only at the very end keeps
        # a long sequence linear, and still makes backward transfer a measurement.
        is_last = len(finished) == len(module.data.tasks)
        measured = ended if module.seals_tasks and not is_last else finished
        for name, scores in module.evaluate(measured, "val").items():
            record.note(name, **scores)
            log_by_task(module, {"top1": scores["top1"]}, name)
        for name in ended:
            record.note(name, **module.inherited_settings())
            if "after_pruning" in record.tasks[name]:
                record.note(name, after_retraining=record.tasks[name]["top1"])
        record.matrix[task] = {name: record.tasks[name]["top1"] for name in finished}
        self._write_pack(module, ended[-1])

    def on_train_epoch_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        if not module.position.mid_epoch:
            now = time.perf_counter()
            module.record.epochs[-1]["seconds"] = round(now - self._clock, 3)
            self._clock = now
            self._write_results(module)

    def on_fit_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        # Packs are missing where a checkpoint was resumed in another folder.
        missing = [task for path, task in pack_paths(module).items() if not path.exists()]
        for task in missing:
            self._write_pack(module, task)
        if missing:
            self._write_results(module)

    def on_validation_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        if trainer.state.fn != "fit":
            self._write_scores(module, "val")

    def on_test_end(self, trainer: Trainer, module: TaskModule) -> None:  # type: ignore[override]
        self._write_scores(module, "test")

    def _write_scores(self, module: TaskModule, split: str) -> None:
        if module.trainer.is_global_zero:
            finished = module.finished_tasks()
            tasks = {name: {**scores, "finished": name in finished} for name, scores in module.scores.items()}
            path = Path(module.trainer.default_root_dir, run_files.EVALUATION_RESULTS[split])
            run_files.write_results(path, {**accuracy_results(tasks), "epochs_done": module.position.epochs})

    def _write_pack(self, module: TaskModule, finished: str) -> None:
        contents = module.contents(finished)
        layers = {key: count_by_owner(owners, len(contents.tasks)) for key, owners in contents.owners.items()}
        for number, task in enumerate(contents.tasks, start=1):
            if task.name in module.data.tasks:
                task.results = module.record.tasks[task.name].copy()
            else:
                module.record.note(task.name, **task.results, recorded=True)
            owned = {key: counts[number] for key, counts in layers.items()}
            module.record.ownership[task.name] = owned
            if task.name not in module.record.masked and (masked := task.masked_weights()):
                module.record.masked[task.name] = masked
        packs, module.record.base = len(pack_paths(module)), contents.base
        module.record.layer_sizes = {key: packs * sum(counts) for key, counts in layers.items()}
        if module.writes_files:
            save_pack(contents, Path(module.trainer.default_root_dir, module.pack_file(finished)))

    def _write_results(self, module: TaskModule) -> None:
        if module.writes_files:
            folder = Path(module.trainer.default_root_dir)
            run_files.write_metrics(folder / run_files.METRICS, module.record.epochs)
            run_files.write_results(folder / run_files.RESULTS, fit_results(module))


def note_accuracy(module: TaskModule, task: str, moment: str) -> None:
    """Measure a task's top-1 now, and record it under the name of this moment."""
    top1 = module.evaluate([task], "val")[task]["top1"]
    module.record.note(task, **{moment: top1})
    log_by_task(module, {moment: top1})


def pack_paths(module: TaskModule) -> dict[Path, str]:
    """The packs of the finished tasks, each with the last task in it."""
    return {Path(module.trainer.default_root_dir, module.pack_file(t)): t for t in module.finished_tasks()}


def fit_results(module: TaskModule) -> dict[str, Any]:
    """The content of results.json."""
    record, packs = module.record, [path for path in pack_paths(module) if path.exists()]
    seconds = record.seconds_by_task()
    tasks = {
        name: {
            **record.tasks[name],
            "weights_owned": sum(owned.values()),
            **({"weights_masked": sum(record.masked.get(name, {}).values())} if record.masked else {}),
            "seconds": seconds.get(name),
            "pack": module.pack_file(name),
        }
        for name, owned in record.ownership.items()
    }
    total = sum(record.layer_sizes.values())
    return {
        **accuracy_results(tasks),
        "method": type(module).__name__,
        "backbone": module.spec.name,
        "seed": module.seed,
        "finished": module.position.epochs == module.schedule.epochs,
        "epochs": {"done": module.position.epochs, "planned": module.schedule.epochs},
        "classes": {name: task.classes for name, task in module.data.tasks.items()},
        "accuracy_matrix": record.matrix,
        "backward_transfer": record.backward_transfer(),
        "weights": weight_totals(total, sum(task["weights_owned"] for task in tasks.values()), record.base),
        "layers": {
            key: {
                "total": size,
                "owned": [owned[key] for owned in record.ownership.values()],
                **(
                    {"masked": [record.masked.get(t, {}).get(key, 0) for t in tasks]} if record.masked else {}
                ),
            }
            for key, size in record.layer_sizes.items()
        },
        "stored_bytes": sum(path.stat().st_size for path in packs) or None,
        "seconds": round(sum(seconds.values()), 3),
        **module.findings(),
    }
