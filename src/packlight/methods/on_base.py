"""Tasks on a base: each learns an adapter over pretrained weights, and depends on no other task."""

from collections.abc import Mapping
from dataclasses import replace

from lightning.pytorch import Callback

from packlight.data.datamodule import TaskInfo
from packlight.methods.sequence import SequenceModule
from packlight.pack.ledger import Ledger
from packlight.targets import Target
from packlight.training import journal
from packlight.training.callbacks.collapse import CollapseGuard
from packlight.training.callbacks.heads import OneLiveHead
from packlight.training.defaults import FITTED_HEAD_SCALE, PRETRAINED_SCALE
from packlight.training.schedule import Phase
from packlight.training.sequence_settings import PackNetSettings

SHARING = "Its weights are a base that the tasks share"


def plan(settings: PackNetSettings, tasks: Mapping[str, TaskInfo]) -> list[Phase]:
    """One phase a task, whose optimiser has only the head."""
    return [_phase(settings, name, task.as_target()) for name, task in tasks.items()]


def _phase(settings: PackNetSettings, task: str, target: Target) -> Phase:
    if not target.learns:
        return Phase(task, "fit", 1, 0.0, epoch_steps=1, whole_passes=False, group="head")
    return replace(
        settings.paced(target.pace).whole_phase(
            task, FITTED_HEAD_SCALE if settings.fit_heads else PRETRAINED_SCALE
        ),
        group="head",
    )


def prepare(module: SequenceModule, ledger: Ledger, tasks_in_pack: int) -> None:
    """Seal the base. A long pack gets a journal, so that a task costs the same however many there are."""
    ledger.keep_as_base()
    for weight in ledger.weights().values():  # Before DDP wraps them, so that it never sends them.
        weight.requires_grad_(False)
    if tasks_in_pack > journal.LONG:
        module.journal = journal.Journal(ledger, module.record, module.progress, module.fixed_entries)


def callbacks(module: SequenceModule) -> list[Callback]:
    progress, own = module.progress, list[Callback]()
    if module.journal:
        own.append(OneLiveHead(module.heads, module.multihead, progress))
    if "lowrank" in module.adapters and "lowrank" in module.run_plan.probed:
        own.append(
            CollapseGuard(
                module.adapters["lowrank"],
                progress,
                module.record,
                module.network,
                module.target,
                module.changed_by,
            )
        )
    return own
