"""Programs as a user of release 0.1 could have written them. Never adapt them to later code."""

from dataclasses import replace
from pathlib import Path

from packlight.callbacks.sequence import BoundaryCallback
from packlight.modules.base import TaskModule
from packlight.modules.classifier import Classifier
from packlight.modules.lesson import Teaching
from packlight.modules.taught import Taught

from packlight.networks.builtin import convnet
from packlight.networks.classifier import as_floats


def frozen_stem_net():
    """A factory that freezes its first block. Release 0.1 trained that block all the same."""
    network = convnet(widths=[8, 12, 16])
    network.block1.requires_grad_(False)
    return network


class BoundaryLog(BoundaryCallback):
    """Appends a line to boundaries.txt for each boundary, with the number of epochs done by then."""

    def on_task_start(self, module, task):
        self.write(module, f"start {task}")

    def on_phase_start(self, module, phase):
        self.write(module, f"enter {phase.task} {phase.name}")

    def on_phase_end(self, module, phase):
        self.write(module, f"leave {phase.task} {phase.name}")

    def on_task_end(self, module, task):
        self.write(module, f"end {task}")

    def write(self, module, event):
        with Path(module.trainer.default_root_dir, "boundaries.txt").open("a") as file:
            print(module.position.epochs, event, file=file)


class OwnStudent(Taught, Classifier):
    """Learns from task a of teacher.safetensors, as VIDStudent would."""

    def prepare_method(self, training):
        teaching = Teaching("teacher.safetensors", teacher_task="a").checked()
        self.distiller = self.add_lesson("a", teaching, teaching.loader(False)).distiller


class HeadFirst(TaskModule):
    """Trains each task's head alone, then all but the first block, with a penalty on large features."""

    def __init__(self, penalty: float = 0.1, **kwargs):  # The annotation makes it a typed setting.
        super().__init__(**kwargs)
        self.penalty = penalty

    def plan(self):
        tasks = list(self.data.tasks)
        phases = [self.recipe.phase(tasks, task, "train", 0.5) for task in tasks]
        return [part for phase in phases for part in (replace(phase, name="head", epochs=1), phase)]

    def prepare_method(self, training):
        self.start = {name: tensor.detach().clone() for name, tensor in self.backbone.named_parameters()}

    def method_callbacks(self):
        return [BoundaryLog()]

    def trainable(self, phase):
        body = [tensor for name, tensor in self.backbone.named_parameters() if not name.startswith("block1.")]
        return [*self.head(phase.task).parameters(), *(body if phase.name == "train" else [])]

    def loss_terms(self, batch):
        features = self.embed(as_floats(batch.pixels))
        labels = self.task_loss(self.head(self.phase.task)(features), batch)
        size = features.square().mean()
        return {"loss": labels + self.penalty * size, "labels": labels, "size": size}

    def findings(self):
        moved = [name for name, now in self.backbone.named_parameters() if not now.equal(self.start[name])]
        return {"moved_blocks": sorted({name.partition(".")[0] for name in moved})}
