"""The one training loop. A method supplies its phases, its loss, and what goes into its pack."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from packlight.data.batches import Batch
from packlight.data.datamodule import TaskData
from packlight.data.store import Store
from packlight.errors import PacklightError, require
from packlight.images.augment import centre_crop
from packlight.networks.backbones import (
    Backbone,
    BackboneSpec,
    build_backbone,
    native_input,
    sized,
    unused_parameters,
)
from packlight.networks.classifier import Pool, Preprocess, Standardise, as_floats, classifier
from packlight.networks.compiling import compiled
from packlight.networks.state import evaluating, snapshot, state_of
from packlight.pack.ledger import whole_pack
from packlight.pack.records import Contents, TaskRecord
from packlight.report import run_files
from packlight.report.record import Record
from packlight.seeds import seeded
from packlight.training.callbacks.boundaries import TaskSequence
from packlight.training.callbacks.checkpoints import CHECKPOINT_VERSION, Checkpoints, saved_state
from packlight.training.callbacks.curves import Curves
from packlight.training.callbacks.results import Results
from packlight.training.callbacks.statistics import Recalibration
from packlight.training.callbacks.wandb_run import WandbRun
from packlight.training.optimizers import WithAdam, build_optimizer, needs_contiguous
from packlight.training.recipe import Override, Recipe
from packlight.training.schedule import Decay, Phase, Position, Schedule
from packlight.training.scoring import Network, Scoring
from packlight.training.trainer_settings import adapt_trainer


class TaskModule(LightningModule):
    """A backbone with a head for each task, trained through a schedule of phases."""

    seals_tasks = False  # Whether a finished task can never change.
    keeps_best = False  # Whether to write best.ckpt.
    suits_mixed_precision = True  # Whether the command line may choose it unasked.

    def __init__(
        self,
        *,
        backbone: str | None = None,
        backbone_args: dict[str, Any] | None = None,
        pretrained: bool = False,
        epochs: int = 8,
        optimizer: str = "torch.optim.SGD",
        optimizer_args: dict[str, Any] | None = None,
        lr: float | list[float] | None = None,
        schedule: Decay = "cosine",
        step_epochs: int = 30,
        overrides: list[Override] | None = None,
        clip_norm: float = 1.0,
        label_smoothing: float = 0.0,
        recalibrate: bool | None = None,
        channels_last: bool = True,
        compile: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        """A backbone with a head for each task.

        Args:
            backbone: A built-in name, a timm name, or the import path of a function that returns a network.
                Null is convnet, or the backbone of the pack that is added to.
            backbone_args: Keyword arguments for the backbone.
            pretrained: Start from the backbone's published weights.
            epochs: The training epochs of each task.
            optimizer: Any torch.optim class.
            optimizer_args: Its arguments beside lr. SGD starts from momentum 0.9 and weight_decay 5e-4.
            lr: The learning rate at the start of training: one, or one a task. Null is 0.1 for SGD, less
                on pretrained weights or under frozen norm, and any other class's own default.
            schedule: How the learning rate falls within a phase. step divides it by 10 every step_epochs.
            step_epochs: The epochs between the steps of the step schedule.
            overrides: Other settings by task and phase, like {task: cars, phase: retrain, lr: 1e-4}.
            clip_norm: The largest norm of a step's gradient. 0 turns clipping off.
            label_smoothing: The share of each label that is spread over all classes.
            recalibrate: Recompute BatchNorm's running statistics at the end of each phase. Null does so
                after a phase of fewer than 40 steps, which is too short for them to settle.
            channels_last: Keep convolutions in the channels-last layout, which is faster.
            compile: Train the backbone through torch.compile. Measure it: it can slow a small network.
            cuda_graphs: Compile, and replay each pass as a CUDA graph. For small networks on a GPU.
        """
        super().__init__()
        require(clip_norm >= 0, f"clip_norm must be 0 or more, not {clip_norm}.")
        require(
            0 <= label_smoothing < 1, f"label_smoothing must be from 0 to below 1, not {label_smoothing}."
        )
        self.backbone_name, self.backbone_args, self.pretrained = backbone, backbone_args or {}, pretrained
        listed = [Override(**entry) if isinstance(entry, dict) else entry for entry in overrides or []]
        self.recipe = Recipe(epochs, lr, schedule, step_epochs, optimizer, optimizer_args or {}, listed)
        self.clip_norm, self.label_smoothing, self.channels_last = clip_norm, label_smoothing, channels_last
        self.recalibrate, self.compiles, self.cuda_graphs = recalibrate, compile or cuda_graphs, cuda_graphs
        self.position, self.record = Position(), Record()
        self.validation: dict[str, float] = {}  # The scores of this epoch's validation, if it had one.
        self.scores: dict[str, dict[str, Any]] = {}  # Those of the latest validation or test, by task.
        self.config: dict[str, Any] | None = None  # From the command line; checkpoints carry it.
        self.run_id: str | None = None
        self._idle: list[nn.Parameter] = []

    # What a method may replace.

    def plan(self) -> list[Phase]:
        """The phases of the run, in order."""
        tasks = list(self.data.tasks)
        return [self.recipe.phase(tasks, task, "train", 0.1 if self.pretrained else 1.0) for task in tasks]

    def build(self, training: bool) -> tuple[Backbone, Preprocess]:
        """The backbone as the run starts from it, and the input that it takes."""
        spec = BackboneSpec(self.backbone_name or "convnet", self.backbone_args)
        size, mean, std = native_input(spec, self.pretrained)
        size = self.data.image_size or size
        backbone = build_backbone(sized(spec, size), size, pretrained=self.pretrained and training)
        return backbone, Preprocess(size, size, mean=mean, std=std)

    def prepare_method(self, training: bool) -> None:
        """Build and check whatever else the method needs, once backbone, heads and schedule exist."""

    def method_callbacks(self) -> list[Callback]:
        return []

    def norm_is_frozen(self, task: str) -> bool:
        """Whether this task must leave the running statistics as they are."""
        return False

    def trainable(self, phase: Phase) -> list[nn.Parameter]:
        """The parameters that this phase's optimiser gets."""
        return [*self.backbone.parameters(), *self.head(phase.task).parameters()]

    def held_whole(self) -> list[Tensor]:
        """Those of them that the task in training cannot change, and so need no gradient."""
        return []

    def special_groups(self) -> list[dict[str, Any]]:
        """Optimiser groups for some of those parameters. A group's `lr_factor` scales its learning rate."""
        return []

    def adam_groups(self) -> list[dict[str, Any]]:
        """Groups that Adam trains at their `own_lr`, whatever the phase's optimiser and rate."""
        return []

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """The loss under "loss", and anything else to log."""
        return {"loss": self.task_loss(self(as_floats(batch.pixels), batch.task), batch)}

    def running_backbone(self) -> nn.Module:
        """The backbone as the task in training runs it."""
        return self.backbone

    def network(self, task: str) -> Network:
        """What evaluates a task: images to logits."""
        return classifier(self.standardise, self.running_backbone(), self.head(task))

    def contents(self, task: str) -> Contents:
        """The pack that holds a finished task. Here that is all of them, on the backbone as it is now."""
        return whole_pack(self.spec, self.backbone, [self.packed_task(n) for n in self.finished_tasks()])

    def pack_file(self, task: str) -> str:
        """Where that pack goes, within the run's folder."""
        return run_files.PACK

    def epoch_metrics(self) -> dict[str, float]:
        """Columns of metrics.csv beside the terms of the loss."""
        return dict(self.validation)

    def findings(self) -> dict[str, Any]:
        """Entries of results.json that are the method's own."""
        return {}

    def inherited_settings(self) -> dict[str, Any]:
        """Settings that are recorded with each task, and that tasks added to its pack follow by default."""
        return {"pretrained": self.pretrained}

    def expect_checkpoint(self, saved: dict[str, Any]) -> None:
        """Called before `prepare` with the checkpoint that will be loaded after it."""

    def identity(self) -> dict[str, Any]:
        """What a checkpoint and a config must agree on. Learning rates may differ, to mend a divergence."""
        tasks, phases = self.data.tasks, self.schedule.phases
        return {
            "class_path": type(self).__name__,
            "backbone": asdict(self.spec),
            "precision": str(self.dtype),
            "tasks": list(tasks),
            "classes": [task.classes for task in tasks.values()],
            "image size and preprocessing": [asdict(task.preprocess) for task in tasks.values()],
            "epochs": [phase.epochs for phase in phases],
            "prune_ratio": [phase.prune for phase in phases],
            "optimizer": [[phase.optimizer.rpartition(".")[2], phase.optimizer_args] for phase in phases],
        }

    # Getting ready.

    def prepare(self, trainer: Trainer, data: TaskData, stage: str) -> None:
        """Build everything and check every setting and image. It needs no other rank, so it can run first."""
        training = stage == "fit"
        if not hasattr(self, "schedule"):
            self.data, self.seed = data, int(os.environ.get("PL_GLOBAL_SEED", 0))
            self._assemble(trainer, training)
        if training:
            require(self.schedule.epochs, "there is nothing to train: every phase has 0 epochs.")
            # Validating after each short epoch on a large split would take longer than training.
            sizes = [task.images.splits for task in data.tasks.values()]
            ratio = sum(len(split["val"]) for split in sizes) // sum(len(split["train"]) for split in sizes)
            adapt_trainer(trainer, self.backbone, self.schedule.epochs, validate_every=max(1, ratio))
            require(
                not self.cuda_graphs
                or (trainer.strategy.root_device.type == "cuda" and trainer.accumulate_grad_batches == 1),
                "cuda_graphs needs a CUDA device, and no gradient accumulation.",
            )
        data.open(*{"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}[stage])
        if training:
            self._check_smallest_batch(trainer.world_size)

    def _assemble(self, trainer: Trainer, training: bool) -> None:
        with seeded(self.seed, "backbone"):
            built, self.preprocess = self.build(training)
        self.spec, self.backbone, self.features = (
            built.spec,
            built.network.requires_grad_().train(),
            built.features,
        )
        self.data.list_tasks(self.preprocess)
        self.standardise, self.pool = Standardise(self.preprocess.mean, self.preprocess.std), Pool()
        self.heads = nn.ModuleList()
        for name, task in self.data.tasks.items():
            with seeded(self.seed, "head", name):  # A head is the same whichever tasks surround it.
                self.heads.append(nn.Linear(built.features, len(task.classes)))
        self._unused = (
            unused_parameters(self.backbone, self.preprocess.size) if trainer.world_size > 1 else []
        )
        self.schedule = Schedule(self.plan())
        # Lightning would convert only after loading a checkpoint, and so round float64 weights to float32.
        trainer.precision_plugin.convert_module(self)
        with seeded(self.seed, "method"):
            self.prepare_method(training)
        running = self.running_backbone()
        self._pass = compiled(running, self.cuda_graphs) if self.compiles else running.__call__
        if self.channels_last and not any(
            needs_contiguous(phase.optimizer) for phase in self.schedule.phases
        ):
            for parameter in self.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        else:
            self.channels_last = False

    def _check_smallest_batch(self, world_size: int) -> None:
        if all(self.data.smallest_batch(task, world_size) > 1 for task in self.data.tasks):
            return
        try:
            with torch.no_grad():
                copy.deepcopy(self.backbone).train()(self.blank_images(1))
        except ValueError:
            raise PacklightError(
                "this backbone's BatchNorm cannot train on a batch of one image. Raise data.batch_size."
            ) from None

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        require(isinstance(data, TaskData), "give the trainer a packlight.TaskData as its datamodule.")
        self.prepare(self.trainer, data, stage)

    def configure_callbacks(self) -> list[Callback]:
        # The order matters: a diverged epoch must not be sealed, and a checkpoint comes after all else.
        training = [Curves(), TaskSequence(), Recalibration(), *self.method_callbacks()]
        return [*training, Results(), Checkpoints(), WandbRun()]

    # Where the run stands.

    @property
    def phase(self) -> Phase:
        """The phase that was entered last."""
        return self.schedule.phases[max(self.position.phases_entered - 1, 0)]

    @property
    def writes_files(self) -> bool:
        return self.trainer.is_global_zero and not self.trainer.fast_dev_run  # type: ignore[attr-defined]

    def finished_tasks(self) -> list[str]:
        left = self.schedule.phases[: self.position.phases_left]
        return [
            t for index, phase in enumerate(left) if self.schedule.closes_task(index) for t in phase.tasks
        ]

    def next_epoch(self) -> tuple[tuple[str, ...], tuple[object, ...]]:
        """The tasks of the first unfinished epoch, and a key for its randomness that ignores other tasks."""
        # By the module's own count of epochs: the trainer's lags by one when a run is resumed.
        phase, epoch = self.schedule.locate(self.position.epochs)
        return phase.tasks, (self.seed, phase.task, phase.name, epoch)

    def tasks_to_score(self) -> list[str]:
        """In `fit`, the task in training. In `validate` and `test`, every task that has been started."""
        if self.trainer.state.fn == "fit":
            return list(self.next_epoch()[0])
        started = self.schedule.phases[: self.position.phases_entered]
        require(
            started, "no task has been trained yet: give the --ckpt_path of a run that has done an epoch."
        )
        return list(dict.fromkeys(task for phase in started for task in phase.tasks))

    def head(self, task: str) -> nn.Module:
        return self.heads[list(self.data.tasks).index(task)]

    def blank_images(self, count: int) -> Tensor:
        """An input for a trial pass through the backbone."""
        return self.standardise.mean.new_zeros(count, 3, self.preprocess.size, self.preprocess.size)

    def sample_images(self, tasks: Sequence[str], split: str) -> Iterator[Tensor]:
        """Batches of up to 1,000 unaugmented images from across a split, the same on every rank."""
        for store in (self.data.tasks[task].stores[split] for task in tasks):
            count = min(len(store), 1000 // len(tasks))
            spread = torch.linspace(0, len(store) - 1, count, dtype=torch.float64).round().long()
            yield from self.images_at(store, spread)

    def images_at(self, store: Store, indices: Tensor) -> Iterator[Tensor]:
        """These images of a split, unaugmented, in batches on the device."""
        for batch in indices.split(self.data.batch_size):
            yield as_floats(centre_crop(store.pixels(batch), self.preprocess.size).to(self.device))

    def packed_task(self, name: str) -> TaskRecord:
        task = self.data.tasks[name]
        return TaskRecord(name, task.classes, task.preprocess, snapshot(state_of(self.head(name))))

    # Training.

    def embed(self, images: Tensor) -> Tensor:
        """The backbone's features of float RGB images in [0, 1]."""
        return self.pool(self._pass(self.standardise(images if self.channels_last else images.contiguous())))

    def forward(self, images: Tensor, task: str) -> Tensor:
        return self.head(task)(self.embed(images))

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(logits.float(), batch.labels, label_smoothing=self.label_smoothing)

    def configure_optimizers(self) -> Optimizer:
        groups = [group for group in self.adam_groups() if group["params"]]
        apart = {id(parameter) for group in groups for parameter in group["params"]}
        rest = [parameter for parameter in self.trainable(self.phase) if id(parameter) not in apart]
        optimizer = build_optimizer(self.phase, rest, self.special_groups())
        return WithAdam(optimizer, groups) if groups else optimizer

    def select_trainable(self) -> None:
        """Keep gradients from the parameters that this phase does not train."""
        active = set(map(id, self.trainable(self.phase))) - set(map(id, [*self._unused, *self.held_whole()]))
        if self.trainer.world_size > 1:  # DDP has fixed the set of parameters that must get a gradient.
            self._idle = [p for p in self.parameters() if id(p) not in active]
        else:
            for parameter in self.parameters():
                parameter.requires_grad_(id(parameter) in active)

    def on_train_epoch_start(self) -> None:
        self.validation = {}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        terms = self.loss_terms(batch)
        # An empty slice is worth nothing, but gives an idle parameter the gradient that DDP waits for.
        loss = sum((parameter.unsqueeze(0)[:0].sum() for parameter in self._idle), terms["loss"])
        return {"loss": loss, "terms": {name: term.detach() for name, term in terms.items()}}

    def on_after_backward(self) -> None:
        for parameter in self._idle:
            parameter.grad = None

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        if gradient_clip_val is not None:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif self.clip_norm:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            if scaler and optimizer.defaults.get("fused"):  # Lightning leaves a fused one's gradients scaled.
                scaler.unscale_(optimizer)
            # Adam's groups apart, or their gradients would shrink the steps of all the rest.
            rest = [p for group in optimizer.param_groups if "own_lr" not in group for p in group["params"]]
            for part in (rest, *(group["params"] for group in optimizer.param_groups if "own_lr" in group)):
                nn.utils.clip_grad_norm_(part, self.clip_norm)

    # Evaluation.

    def evaluate(self, tasks: list[str], split: str) -> dict[str, dict[str, Any]]:
        """Score tasks on a whole split, outside Lightning's loops. Every rank must call it."""
        scoring = Scoring(self.data.tasks, split, self.network)
        with evaluating(self):
            for batch in self.data.evaluation_batches(tasks, split):
                scoring.update(batch.to(self.device))
        return scoring.compute()

    def on_validation_epoch_start(self) -> None:
        self._scoring = Scoring(self.data.tasks, "val", self.network)

    def on_test_epoch_start(self) -> None:
        self._scoring = Scoring(self.data.tasks, "test", self.network)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._scoring.update(batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._scoring.update(batch)

    def on_validation_epoch_end(self) -> None:
        self.validation = self._finish_scoring("val")

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def _finish_scoring(self, split: str) -> dict[str, float]:
        self.scores = self._scoring.compute()
        del self._scoring
        means = {}
        for top in ("top1", "top5"):
            if values := [task[top] for task in self.scores.values() if task[top] is not None]:
                means[f"{split}_{top}"] = sum(values) / len(values)
        # In fit, curves go by task. Elsewhere None is True, without its warning when there is no logger.
        self.log_dict(means, logger=False if self.trainer.state.fn == "fit" else None)
        return means

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["packlight"] = {
            "format_version": CHECKPOINT_VERSION,
            "config": self.config,
            "run_id": self.run_id,
            "identity": self.identity(),
            "position": asdict(self.position),
            "record": vars(self.record),
        }

    def check_checkpoint(self, saved: dict[str, Any], resuming: bool) -> None:
        """Refuse a checkpoint of another run, or one that training cannot continue from exactly."""
        for setting, value in self.identity().items():
            stored = saved["identity"].get(setting)
            require(
                stored == value,
                f"the checkpoint does not match the config in its {setting}: it has {stored!s:.200}, and the "
                f"config has {value!s:.200}. With --ckpt_path alone, its own config is used.",
            )
        require(
            not (resuming and saved["position"]["mid_epoch"]),
            "this checkpoint was written in the middle of an epoch. Resume from the run's last.ckpt.",
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = saved_state(checkpoint)
        self.check_checkpoint(saved, resuming=self.trainer.state.fn == "fit")
        self.position, self.record = Position(**saved["position"]), Record(**saved["record"])
