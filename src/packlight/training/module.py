"""The one training loop: it builds a method's parts in order, and runs them under Lightning."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType, move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from packlight.data.batches import PADDING, Batch
from packlight.data.datamodule import TaskData, data_of
from packlight.data.described import DescribedData
from packlight.data.tasks import HELD_SPLIT
from packlight.errors import PacklightError, listing, require
from packlight.networks.backbones import NameOrModule
from packlight.networks.classifier import Pool, Standardise, as_floats
from packlight.networks.compiling import TrainingPass
from packlight.norm import freeze_statistics
from packlight.report.data_text import as_text
from packlight.report.record import Record
from packlight.seeds import seeded
from packlight.training.arguments import Arguments, plain_values
from packlight.training.callbacks.boundaries import TaskSequence
from packlight.training.callbacks.checkpoints import Checkpoints
from packlight.training.callbacks.curves import Curves
from packlight.training.callbacks.describing import TaskStatistics
from packlight.training.callbacks.gradients import GradientSelection
from packlight.training.callbacks.locking import FolderLock
from packlight.training.callbacks.loss_scale import LossScale
from packlight.training.callbacks.patience import Patience
from packlight.training.callbacks.phase_bar import PhaseBar
from packlight.training.callbacks.results import BoundaryScores, ResultFiles, ScoreFiles
from packlight.training.callbacks.statistics import Recalibration
from packlight.training.callbacks.wandb_run import WandbRun
from packlight.training.checkpoint import CHECKPOINT_VERSION, for_lightning, mismatch, saved_state
from packlight.training.circumstances import circumstances
from packlight.training.journal import with_journal
from packlight.training.launchers import HANDED_BACK, HandBack, one_thread
from packlight.training.method import Method
from packlight.training.multihead import Multihead
from packlight.training.optimizers import (
    clip_gradients,
    needs_contiguous,
    optimizer_with_adam,
    unscale_gradients,
)
from packlight.training.part import Part
from packlight.training.recipe import Override
from packlight.training.released_attributes import released_attributes
from packlight.training.schedule import Decay, Phase, Position, Progress, Schedule
from packlight.training.scoring import Network, Scorer
from packlight.training.settings import Context
from packlight.training.trainer_settings import adapt_trainer, check_trainer, check_training_pass

log = logging.getLogger(__name__)

_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("test",)}


@released_attributes
class TaskModule(Method):
    """A backbone with a head for each task, trained through a schedule of phases.

    A new method subclasses it, and replaces some of the methods of `Method`.
    """

    def __init__(
        self,
        *,
        backbone: NameOrModule | None = None,
        backbone_args: dict[str, Any] | None = None,
        pretrained: bool = False,
        epochs: int | None = None,
        steps: int | None = None,
        patience: int | None = None,
        optimizer: str | None = None,
        optimizer_args: dict[str, Any] | None = None,
        lr: float | list[float] | None = None,
        schedule: Decay | None = None,
        step_epochs: int = 30,
        overrides: list[Override] | None = None,
        clip_norm: float = 1.0,
        label_smoothing: float | None = None,
        recalibrate: bool | None = None,
        statistics: bool | None = None,
        channels_last: bool = True,
        compile: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        """A backbone with a head for each task.

        Args:
            backbone: A built-in name, a timm name, or the import path of a function that returns a network.
                From Python, also an nn.Module. Null is convnet, or the backbone of the pack that is added to.
            backbone_args: Keyword arguments for the backbone.
            pretrained: Start from the backbone's published weights.
            epochs: The passes over each task's training images. Null is 8, or 4 on a base, and more for a
                task with so few images that those would be too few steps.
            steps: Train each task for about this many steps, in place of epochs.
            patience: End a phase, at its best weights, when top-1 on held-out training images has not risen
                for this many epochs.
            optimizer: Any torch.optim class. Null is SGD, or on a base AdamW if neither lr nor
                optimizer_args is given.
            optimizer_args: Its arguments beside lr. SGD starts from momentum 0.9 and weight_decay 5e-4.
            lr: The learning rate at the start of training: one, or one a task. Null is 0.1 for SGD, less
                on pretrained weights or under frozen norm, and any other class's own default.
            schedule: How the learning rate falls within a phase. step divides it by 10 every step_epochs,
                and one_cycle warms up first. Null is cosine, or one_cycle on a base.
            step_epochs: The epochs between the steps of the step schedule.
            overrides: Other settings by task and phase, like {task: cars, phase: retrain, lr: 1e-4}.
            clip_norm: The largest norm of a step's gradient. 0 turns clipping off.
            label_smoothing: The share of each label that is spread over all classes. Null is 0, or 0.1 on a
                base.
            recalibrate: Recompute BatchNorm's running statistics at the end of each phase. Null does so
                after a phase of fewer than 40 steps, which is too short for them to settle.
            statistics: Store with each task what finds it without its name, tells unknown images and
                calibrates its scores. Null is true.
            channels_last: Keep convolutions in the channels-last layout, which is faster.
            compile: Train the backbone through torch.compile. Measure it: it can slow a small network.
            cuda_graphs: Compile, and replay each pass as a CUDA graph. For small networks on a GPU.
        """
        super().__init__()
        self.arguments = Arguments()
        self.arguments.add(TaskModule.__init__, locals())
        require(clip_norm >= 0, f"clip_norm must be 0 or more, not {clip_norm}.")
        require(
            0 <= (label_smoothing or 0) < 1,
            f"label_smoothing must be from 0 to below 1, not {label_smoothing}.",
        )
        for name, count in {"steps": steps, "patience": patience}.items():
            require(count is None or count >= 1, f"{name} must be 1 or more, not {count}.")
        with warnings.catch_warnings():  # A checkpoint leaves out a backbone or a teacher that is a module.
            warnings.filterwarnings("ignore", "Attribute '(backbone|teacher)' is an instance of `nn.Module`")
            self.save_hyperparameters(logger=False)
        self.config: dict[str, Any] | None = None  # From the command line; checkpoints carry it.
        self.run_id: str | None = None
        self._expected: dict[str, Any] | None = None
        self._built_for: str | None = None  # "training", or "scoring", which needs no teacher.
        self._built_layers: set[str] = set()
        self._callbacks: list[Callback] = []
        self.folder_lock = FolderLock()
        self._fingerprints: dict[str, str] = {}

    # Getting ready.

    def expect_checkpoint(self, saved: dict[str, Any]) -> None:
        """Called before `prepare` with the checkpoint that will be loaded, so that its plan is kept."""
        self._expected = {key: saved.get(key) for key in ("identity", "origin")}

    def prepare(self, trainer: Trainer, data: TaskData, stage: str) -> None:
        """Build everything and check every setting and image. It needs no other rank, so it can run first."""
        training, convert = stage == "fit", trainer.precision_plugin.convert_module
        check_trainer(trainer)
        if self._built_for is None:
            self._assemble(data, training, convert)
        elif training and self._built_for == "scoring":  # Build the teachers too, and keep all else.
            saved, weights = self._saved(), self.state_dict()
            self._assemble(DescribedData(self.identity()), training, convert)
            self._restore(saved)
            self.load_state_dict(weights, strict=False)
        data.serve(self.progress, self.tasks, all_of_them=training, feeding=self.settings.feeding)
        if training:
            self.data = data
            adapt_trainer(trainer, self.backbone, self.progress.schedule, data, self.settings.cuda_graphs)
            data.teach({task: size for part in self.parts for task, size in part.teacher_sizes().items()})
        held = [HELD_SPLIT] if training and self.settings.patience else []
        data.open(*_SPLITS[stage], *held, one_at_a_time=training and self.journal is not None)
        if training:
            self._fingerprints = data.fingerprints()
            check_training_pass(self.multihead, data, trainer.world_size)

    def _assemble(self, data: TaskData, training: bool, convert: Callable[[nn.Module], object]) -> None:
        for name in self._built_layers:
            delattr(self, name)
        self._built_for, self._built_layers, self.journal, before = None, set(), None, set(self._modules)
        selected, seed = data.select(), int(os.environ.get("PL_GLOBAL_SEED", 0))
        classes, held_out = {t.name: t.classes for t in selected}, all(t.holds_out for t in selected)
        self.data = data
        self.settings = self.resolve(Context(seed, classes, data.image_size, held_out, self._expected))
        with seeded(seed, "backbone"):
            built, self.preprocess = self.build(training)
        self.tasks = data.list_tasks(self.preprocess, selected, self.settings.feeding)
        self.spec, self.backbone, self.features = built.spec, built.network, built.features
        self._add_heads()
        self.record, self.progress = Record(), Progress(Schedule(self.plan()), seed)
        self.scorer, self.task_statistics = Scorer(self.network, self), TaskStatistics(self.unsealed)
        # Lightning would convert only after loading a checkpoint, and so round float64 weights to float32.
        convert(self)
        with seeded(seed, "method"):
            self.prepare_method(training)
        self._add_parts()
        # DDP would send these before every step. `share_buffers` does when they are needed.
        self._ddp_params_and_buffers_to_ignore = list(dict(self.named_buffers(remove_duplicate=False)))
        self._built_for, self._built_layers = "training" if training else "scoring", {*self._modules} - before
        for name, reason in self.unused_settings().items() if training else ():
            if name.partition(" ")[0] in self.settings.spelled_out:
                log.warning("Ignoring model.%s, because %s.", name, reason)

    def _add_heads(self) -> None:
        self.standardise, self.pool = Standardise(self.preprocess.mean, self.preprocess.std), Pool()
        heads: dict[str, nn.Module] = {}
        for name, task in self.tasks.items():
            with seeded(self.settings.seed, "head", name):  # It is the same whichever tasks surround it.
                heads[name] = nn.Linear(self.features, len(task.classes))
        self.heads, frozen = nn.ModuleList(heads.values()), self.settings.frozen_in(self.backbone)
        self.multihead = Multihead(self.standardise, self.backbone, heads, self.preprocess.size, frozen)
        self.backbone.requires_grad_().train()
        for tensor in self.multihead.frozen_tensors():
            tensor.requires_grad_(False)
        for layer in self.multihead.frozen_norms():
            freeze_statistics(layer)

    def _add_parts(self) -> None:
        settings, running = self.settings, self.running_backbone()
        contiguous = any(needs_contiguous(phase.optimizer) for phase in self.progress.schedule.phases)
        channels_last = settings.channels_last and not contiguous
        self._pass = TrainingPass(
            self.standardise, running, channels_last, settings.compile, settings.cuda_graphs
        )
        self.recalibration = Recalibration(self.multihead, running, settings.recalibrate, self.norm_is_frozen)
        self._gradients = GradientSelection(self.parameters, self._with_gradients, self.multihead, running)
        described = [self.task_statistics] if settings.statistics and self.describes_tasks else []
        self._own_callbacks = [*described, *self.method_callbacks()]
        watched = (self.progress, self.record, self.scorer, self._changed_by, self.is_settled)
        self._patience = [Patience(settings.patience, *watched)] if settings.patience else []
        self.parts = [one for one in (*self._own_callbacks, *self._patience) if isinstance(one, Part)]
        for parameter in self.parameters() if channels_last else ():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)

    def run_facts(self, trainer: Trainer) -> dict[str, Any]:
        """The entries of results.json that are known before training."""
        return {
            "method": type(self).__name__,
            "backbone": self.spec.name,
            "seed": self.settings.seed,
            "arguments": plain_values(self.hparams),
            "resolved": {
                "optimizer": self.settings.recipe.optimizer,
                "schedule": self.settings.recipe.schedule,
                "label_smoothing": self.settings.label_smoothing,
            },
            "fingerprints": self._fingerprints,
            "classes": {name: task.classes for name, task in self.tasks.items()},
            **circumstances(trainer, self.data, has_config=self.config is not None),
        }

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        self._max_epochs, self._predicting = trainer.max_epochs, dict[str, Network]()
        if trainer.state.fn == "predict" and not isinstance(trainer.datamodule, TaskData):
            self._callbacks = []
            return self._callbacks
        self.prepare(trainer, data_of(trainer), trainer.state.fn.value)
        if (
            trainer.state.fn == "fit" and self.config is None and trainer.is_global_zero
        ):  # The command prints it.
            found = self.data.described()
            log.log(
                logging.WARNING if any(task["notes"] for task in found.values()) else logging.INFO,
                as_text(found),
            )
        progress, record, scorer = self.progress, self.record, self.scorer
        for bar in trainer.callbacks:
            if isinstance(bar, PhaseBar):
                bar.follow(progress, scorer)
        facts = self.run_facts(trainer)
        outputs = (self.contents, self.pack_file, self.findings)
        files = ResultFiles(progress, record, self.tasks, facts, *outputs, sparingly=self.journal is not None)
        # The order matters: a diverged epoch must not be sealed, and a checkpoint comes after all else.
        self._callbacks = [
            scorer,
            Curves(progress, record, self.parameters, self.epoch_metrics),
            *self._patience,
            TaskSequence(progress),
            LossScale(),
            self._gradients,
            self.recalibration,
            *self._own_callbacks,
            BoundaryScores(progress, record, scorer, self.seals_tasks, self.inherited_settings()),
            files,
            ScoreFiles(progress, scorer),
            Checkpoints(progress, record, self.keeps_best, self.journal),
            WandbRun(trainer, files, self.config),
            self.folder_lock,
            *([] if self.config else [HandBack(self._saved)]),
        ]
        return self._callbacks

    # Training.

    def forward(self, images: Tensor, task: str | None = None) -> Tensor:
        """A task's logits for float RGB images in [0, 1]. A module of one task needs no name."""
        require(self._built_for, "the module has no network yet: fit it, or use load_from_checkpoint.")
        task = next(iter(self.tasks)) if task is None and len(self.tasks) == 1 else task
        if task not in self.tasks:
            raise PacklightError(f"name one of the tasks {listing(self.tasks, 50)}, not {task!r}.")
        if self.seals_tasks and self.progress.has_finished(task):  # The live backbone has moved on.
            return self.network(task)(images)
        return self.head(task)(self.embed(images))

    def _with_gradients(self) -> list[nn.Parameter]:
        held = set(map(id, self.held_whole()))
        return [parameter for parameter in self.trainable(self.phase) if id(parameter) not in held]

    def _changed_by(self, phase: Phase) -> list[Tensor]:
        return [*self.trainable(phase), *self.backbone.buffers()]

    def configure_optimizers(self) -> Optimizer:
        parameters = self.trainable(self.phase)
        return optimizer_with_adam(self.phase, parameters, self.special_groups(), self.adam_groups())

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        terms = self.loss_terms(batch)
        logged = {name: term.detach() for name, term in terms.items()}
        return {"loss": self._gradients.reaching_all(terms["loss"]), "terms": logged}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        plugin = self.trainer.precision_plugin
        unscale_gradients(optimizer, getattr(plugin, "scaler", None))
        if gradient_clip_val is not None:  # The mixed plugin's own method refuses any fused optimiser.
            algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
            Precision.clip_gradients(plugin, optimizer, gradient_clip_val, algorithm)
        elif self.settings.clip_norm:
            clip_gradients(optimizer, self.settings.clip_norm)

    # Scoring and predicting.

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.scorer.update(batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.scorer.update(batch)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, Tensor]:
        """Logits by task: of its own task for a batch of a `TaskData`, and of every task for plain images."""
        require(self._built_for, "the module has no network yet: fit it, or give a ckpt_path.")
        if isinstance(batch, Batch):
            images, tasks = as_floats(batch.pixels[batch.labels != PADDING]), [batch.task]
        else:
            images, tasks = batch if isinstance(batch, Tensor) else batch[0], self.progress.started_tasks()
        self._predicting = {task: self._predicting.get(task) or self.network(task) for task in tasks}
        return {task: network(images) for task, network in self._predicting.items()}

    # Checkpoints.

    def fixed_entries(self) -> dict[str, Any]:
        """What a checkpoint holds that stays the same throughout a fit."""
        run = {"config": self.config, "run_id": self.run_id}
        return {**run, "identity": self.identity(), "fingerprints": self._fingerprints}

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
        return checkpoint["packlight"]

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

    def check_checkpoint(self, saved: dict[str, Any], resuming: bool) -> None:
        """Refuse a checkpoint of another run, or one that training cannot continue from exactly."""
        if fault := mismatch(self.identity(), saved["identity"]):
            raise PacklightError(fault)
        require(
            not (resuming and saved["position"]["mid_epoch"]),
            "this checkpoint was written in the middle of an epoch. Resume from the run's last.ckpt.",
        )
        before = (saved.get("fingerprints") or {}) if resuming else {}
        changed = [task for task, found in before.items() if self._fingerprints.get(task) != found]
        require(
            not changed,
            f"the images or labels of task {listing(changed)} have changed since this checkpoint. "
            "Put them back to resume. To train on the new ones, start a new run, with --model.pack and "
            "--model.update for a finished task.",
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = move_data_to_device(saved_state(checkpoint), "cpu")
        if "journal" in saved:
            saved = with_journal(saved, Path(str(self.trainer.ckpt_path)).parent)
        resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        if self._built_for is None or (not self._expected and mismatch(self.identity(), saved["identity"])):
            self._follow(saved, resuming)
        self.check_checkpoint(saved, resuming)
        self._restore(saved)
        if self._built_for == "scoring":
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {k: v for k, v in state.items() if not k.startswith("distiller.")}

    def _follow(self, saved: dict[str, Any], resuming: bool) -> None:
        """Build for a checkpoint that nobody announced. A trainer shows it only after the callbacks."""
        self.expect_checkpoint(saved)
        dtype = self.dtype if self._built_for else getattr(torch, saved["identity"]["precision"][6:])
        data = self.data if resuming else DescribedData(saved["identity"])
        self._assemble(data, resuming, partial(type(self).to, dtype=dtype))
        if self._callbacks:
            trainer: Any = self.trainer
            others = [callback for callback in trainer.callbacks if callback not in self._callbacks]
            trainer.fit_loop.max_epochs = self._max_epochs
            for callback in (fresh := self.configure_callbacks()):
                callback.setup(trainer, self, trainer.state.fn)
            last = [callback for callback in others if isinstance(callback, Checkpoint)]
            trainer.callbacks = [*(callback for callback in others if callback not in last), *fresh, *last]

    def _restore(self, saved: dict[str, Any]) -> None:
        self.progress.position = Position(**saved["position"])
        self._fingerprints = self._fingerprints or saved.get("fingerprints") or {}
        vars(self.record).update(vars(Record(**saved["record"])))
        for part in self.parts:
            part.load(saved)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. It needs no images, no teacher and no earlier pack."""
        checkpoint_path, stored = for_lightning(checkpoint_path, kwargs.get("weights_only"))
        kwargs = stored | kwargs
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
