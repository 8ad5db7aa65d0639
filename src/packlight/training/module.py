"""The one training loop: it runs a method's parts under Lightning."""

import logging
import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor
from torch.optim import Optimizer

from packlight.data.batches import PADDING, Batch
from packlight.data.datamodule import TaskData, data_of
from packlight.data.splitting import HELD_SPLIT
from packlight.errors import PacklightError, listing, require
from packlight.networks.backbones import NameOrModule
from packlight.networks.classifier import as_floats
from packlight.report.data_text import as_text
from packlight.training.arguments import Arguments, plain_values
from packlight.training.callbacks.boundaries import TaskSequence
from packlight.training.callbacks.checkpoints import Checkpoints
from packlight.training.callbacks.curves import Curves
from packlight.training.callbacks.locking import FolderLock
from packlight.training.callbacks.loss_scale import LossScale
from packlight.training.callbacks.phase_bar import PhaseBar
from packlight.training.callbacks.results import BoundaryScores, ResultFiles, ScoreFiles
from packlight.training.callbacks.wandb_run import WandbRun
from packlight.training.circumstances import circumstances
from packlight.training.fingerprints import Fingerprints
from packlight.training.launchers import HandBack
from packlight.training.optimizers import clip_gradients, optimizer_with_adam, unscale_gradients
from packlight.training.plan_text import overview
from packlight.training.recipe import Override
from packlight.training.saving import Saving
from packlight.training.schedule import Decay
from packlight.training.scoring import Network
from packlight.training.trainer_settings import adapt_trainer, check_trainer, check_training_pass

log = logging.getLogger(__name__)
_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("test",)}


class TaskModule(Saving):
    """A backbone with a head for each task, trained through a schedule of phases.

    A new method subclasses it, and replaces some of the methods of `Method`.
    """

    def __init__(
        self,
        *,
        backbone: NameOrModule | None = None,
        backbone_args: dict[str, Any] | None = None,
        pretrained: bool | None = None,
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
        allow_import: bool = False,
    ) -> None:
        """A backbone with a head for each task.

        Args:
            backbone: A built-in name, a timm name, or the import path of a function that returns a network.
                From Python, also an nn.Module. Null is DINOv2-S for tasks that are given as paths, the
                backbone of the pack that is added to, or else convnet.
            backbone_args: Keyword arguments for the backbone. For timm's, `stages` lists those whose maps
                the head gets too.
            pretrained: Start from the backbone's published weights. Null does so for a timm name with a tag,
                such as resnet18.a1_in1k.
            epochs: The passes over each task's training images. Null is 8, or 4 on a base, or 1 before
                pruning pretrained weights, and more for a task with too few images for enough steps.
            steps: Train each task for about this many steps, in place of epochs.
            patience: End a phase, at its best weights, when top-1 on held-out training images has not risen
                for this many epochs. Lopsided classes count equally in it.
            optimizer: Any torch.optim class. Null is SGD, or AdamW if pretrained and for a student.
            optimizer_args: Its arguments beside lr. SGD starts from momentum 0.9 and weight_decay 5e-4.
            lr: The learning rate at the start of training: one, or one a task. For AdamW on pretrained
                weights it is 0.001, and the other rates follow it.
                For SGD it is 0.1, less on pretrained weights or under
                frozen norm.
            schedule: How the learning rate falls within a phase. step divides it by 10 every step_epochs,
                and one_cycle warms up first. Null is cosine, or one_cycle if pretrained.
            step_epochs: The epochs between the steps of the step schedule.
            overrides: Other settings by task and phase, like {task: cars, phase: retrain, lr: 1e-4}.
            clip_norm: The largest norm of a step's gradient. 0 turns clipping off.
            label_smoothing: The share of each label that is spread over all classes. Null is 0, or 0.1 if
                pretrained.
            recalibrate: Recompute BatchNorm's running statistics at the end of each phase. Null does so
                after a phase of fewer than 40 steps, which is too short for them to settle.
            statistics: Store with each task what finds it without its name, tells unknown images and
                calibrates its scores. Null is true.
            channels_last: Keep convolutions in the channels-last layout, which is faster.
            compile: Train the backbone through torch.compile. Measure it: it can slow a small network.
            cuda_graphs: Compile, and replay each pass as a CUDA graph. For small networks on a GPU.
            allow_import: Let a pack or a checkpoint import the code that it names, such as a factory.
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
        self._callbacks: list[Callback] = []
        self.folder_lock, self.fingerprints = FolderLock(), Fingerprints()

    def prepare(self, trainer: Trainer, data: TaskData, stage: str) -> None:
        """Build everything and check every setting and image. It needs no other rank, so it can run first."""
        training, convert = stage == "fit", trainer.precision_plugin.convert_module
        check_trainer(trainer)
        self.data = data
        if training and self._built_for == "scoring" and self.progress.position.phases_entered:
            saved, weights = self._saved(), self.state_dict()  # Build the teachers too, and keep all else.
            self.expect_checkpoint(saved)
            self._assemble(trainer, data, training, convert)
            self._restore(saved)
            self.load_state_dict(weights, strict=False)
        elif self._built_for is None or (training and self._built_for == "scoring"):
            self._assemble(trainer, data if training or not self._stored else None, training, convert)
        plan = self.run_plan
        data.serve(self.progress, self.tasks, plan.apart, held_split=bool(plan.patience))
        if training:
            require(
                data.tasks.keys() == self.tasks.keys(),
                f"the module trains the tasks {listing(self.tasks)}, and the data has only "
                f"{listing(data.tasks)}.",
            )
            adapt_trainer(trainer, self.backbone, self.progress.schedule, data, plan.cuda_graphs)
            data.teach({task: size for part in self.parts for task, size in part.teacher_sizes().items()})
        held = [HELD_SPLIT] if training and plan.patience else []
        data.stores.open(*_SPLITS[stage], *held, one_at_a_time=training and self.journal is not None)
        if training:
            self.fingerprints.measure(data.tasks)
            check_training_pass(self.multihead, data, trainer.world_size)

    def overview(self) -> str:
        """What a fit prints before its first step: the images that it has found, and the gist of its plan."""
        return f"{as_text(self.data.described())}\n\n{overview(self.run_plan)}"

    def run_facts(self, trainer: Trainer) -> dict[str, Any]:
        """The entries of results.json that are known before training."""
        plan = self.run_plan
        return {
            "method": type(self).__name__,
            "backbone": self.spec.name,
            "seed": plan.seed,
            "arguments": plain_values(self.hparams),
            "plan": plan.to_dict(),
            "resolved": {
                "optimizer": plan.phases[0].optimizer,
                "schedule": plan.phases[0].schedule,
                "label_smoothing": plan.label_smoothing,
                "pretrained": plan.pretrained,
            },
            "fingerprints": self.fingerprints.whole,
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
        ):  # A run prints its own.
            has_notes = any(task["notes"] for task in self.data.described().values())
            log.log(logging.WARNING if has_notes else logging.INFO, self.overview())
        progress, record, scorer = self.progress, self.record, self.scorer
        for bar in trainer.callbacks:
            if isinstance(bar, PhaseBar):
                bar.follow(progress, scorer)
        facts = self.run_facts(trainer)
        outputs = (self.contents, self.pack_file, self.findings)
        files = ResultFiles(progress, record, self.tasks, facts, *outputs, sparingly=self.journal is not None)
        best_by = f"val_{next(iter(self.tasks.values())).as_target().merit}"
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
            BoundaryScores(
                progress, record, scorer, self.seals_tasks, self.recorded_settings, self.fingerprints.changed
            ),
            files,
            ScoreFiles(progress, scorer),
            Checkpoints(progress, record, best_by if self.keeps_best else None, self.journal),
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
        elif self.run_plan.clip_norm:
            clip_gradients(optimizer, self.run_plan.clip_norm)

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

    def _rebuild(self, saved: dict[str, Any], resuming: bool) -> None:
        super()._rebuild(saved, resuming)
        if self._callbacks:  # The trainer has those of the earlier build.
            trainer: Any = self.trainer
            others = [callback for callback in trainer.callbacks if callback not in self._callbacks]
            trainer.fit_loop.max_epochs = self._max_epochs
            for callback in (fresh := self.configure_callbacks()):
                callback.setup(trainer, self, trainer.state.fn)
            last = [callback for callback in others if isinstance(callback, Checkpoint)]
            trainer.callbacks = [*(callback for callback in others if callback not in last), *fresh, *last]
