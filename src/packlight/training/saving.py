"""What a method puts into a checkpoint, and how it takes one up again."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch.utilities import move_data_to_device

from packlight.errors import require
from packlight.report.record import Record
from packlight.training.arguments import plain_values
from packlight.training.assembly import Assembly
from packlight.training.checkpoint import CHECKPOINT_VERSION, Stored, for_lightning, saved_state
from packlight.training.fingerprints import Fingerprints
from packlight.training.launchers import HANDED_BACK, one_thread
from packlight.training.permission import check_stored_code, without_permission
from packlight.training.resuming import mismatch
from packlight.training.schedule import Position, Progress


class Saving(Assembly):
    """The checkpoint hooks of `TaskModule`."""

    config: dict[str, Any] | None = None  # The run's config.yaml, if it has one. Checkpoints carry it.
    run_id: str | None = None
    fingerprints: Fingerprints

    def expect_checkpoint(self, saved: dict[str, Any]) -> None:
        """Called before `prepare` with the checkpoint that will be loaded, so that its plan is followed."""
        self._stored = Stored.of(saved, plain_values(self.hparams))

    def fixed_entries(self) -> dict[str, Any]:
        """What a checkpoint holds that stays the same throughout a fit."""
        run = {"config": self.config, "run_id": self.run_id, "plan": self.run_plan.to_dict()}
        return {**run, "identity": self.identity(), **self.fingerprints.saved()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain_values(self.hparams)
        in_journal = self.journal and self.journal.entries
        checkpoint["packlight"] = {
            "format_version": CHECKPOINT_VERSION,
            "position": asdict(self.progress.position),
            **(in_journal or {**self.fixed_entries(), "record": vars(self.record)}),
            **{key: value for part in self.parts for key, value in part.save().items()},
        }

    def _saved(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = {}
        self.on_save_checkpoint(checkpoint)
        return saved_state(checkpoint, Path())

    def check_checkpoint(self, saved: dict[str, Any], resuming: bool) -> None:
        """Refuse a checkpoint of another run, or one that training cannot continue from exactly."""
        for setting, value in self.identity().items():
            if saved["identity"].get(setting) != value:
                raise mismatch(setting, saved["identity"].get(setting), value)
        if resuming:
            then = Progress(self.progress.schedule, 0, Position(**saved["position"]))
            require(
                not then.position.mid_epoch,
                "this checkpoint was written in the middle of an epoch. Resume from the run's last.ckpt.",
            )
            self.fingerprints.check(saved, set(then.finished_tasks()), self.seals_tasks)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        folder = Path(str(trainer.ckpt_path)).parent if trainer else Path()
        if isinstance(checkpoint.get("packlight"), dict):
            checkpoint["packlight"] = move_data_to_device(checkpoint["packlight"], "cpu")
        saved = saved_state(checkpoint, folder)
        resuming = trainer is not None and trainer.state.fn == "fit"
        followed = [self.run_plan, self._stored and self._stored.plan] if self._built_for else []
        self.expect_checkpoint(saved)
        if self._stored and self._stored.plan not in followed:
            self._rebuild(saved, resuming)
        self.check_checkpoint(saved, resuming)
        self._restore(saved)
        if self._built_for == "scoring":
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {k: v for k, v in state.items() if not k.startswith("distiller.")}

    def _rebuild(self, saved: dict[str, Any], resuming: bool) -> None:
        """Rebuild the module from a checkpoint that was passed to the Trainer directly."""
        dtype = self.dtype if self._built_for else getattr(torch, saved["identity"]["precision"][6:])
        data = self.data if resuming else None
        self._assemble(self._trainer, data, resuming, partial(type(self).to, dtype=dtype))

    def _restore(self, saved: dict[str, Any]) -> None:
        self.progress.position = Position(**saved["position"])
        self.fingerprints.restore(saved)
        vars(self.record).update(vars(Record(**saved["record"])))
        for part in self.parts:
            part.load(saved)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in torch. After a fit in workers, this is where the module learns all that they did."""
        if HANDED_BACK not in state_dict:
            return super().load_state_dict(state_dict, strict, assign)
        weights = dict(state_dict)
        checkpoint = {"packlight": weights.pop(HANDED_BACK), "state_dict": weights}
        with one_thread():
            self.on_load_checkpoint(checkpoint)
            return super().load_state_dict(checkpoint["state_dict"], strict, assign)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. It needs no images, no teacher and no earlier pack."""
        checkpoint, stored = for_lightning(checkpoint_path, kwargs.get("weights_only"))
        stored = {key: value for key, value in without_permission(stored).items() if key not in kwargs}
        check_stored_code(stored, kwargs, kwargs.get("allow_import"))
        kwargs = stored | kwargs
        return super().load_from_checkpoint(checkpoint, *args, **kwargs)
