"""A teacher from what the user names: a pack, published weights, a function, or a module."""

import hashlib
import inspect
import pkgutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from packlight.distill.teacher import Teacher
from packlight.errors import PacklightError, listing, require
from packlight.files import user_path
from packlight.images.listing import composed
from packlight.inference.pack import Pack, load_pack
from packlight.networks.backbones import (
    BackboneSpec,
    NameOrModule,
    build_network,
    native_input,
    require_finite,
    sized,
    trial_pass,
)
from packlight.networks.classifier import Standardise, classifier
from packlight.networks.from_timm import names_a_repository
from packlight.networks.state import state_of
from packlight.pack.records import TaskRecord
from packlight.pack.seal import raw_bytes
from packlight.seeds import seeded

SELF = "self"  # As a task's teacher: its own network before pruning.


def names_a_pack(teacher: NameOrModule) -> bool:
    if not isinstance(teacher, str) or names_a_repository(teacher):
        return False
    is_path = teacher.endswith(".safetensors") or Path(teacher).name != teacher
    return is_path or (teacher != SELF and user_path(teacher).is_file())


def load_teacher(
    name: NameOrModule,
    task: str | None,
    size: int | None,
    allow_import: bool,
    learner: str | None = None,
    student_size: int = 224,
) -> Teacher:
    """From a pack's path, or from a network with its usual input and no classes."""
    require(name != SELF, "only a task that PackNetTask prunes can be its own teacher.")
    if not (isinstance(name, str) and names_a_pack(name)):
        require(task is None, f"teacher_task is for a pack, and there is no pack file {name!r:.60}.")
        return outside_teacher(name, {"size": size} if size else {}, None, student_size)
    pack = load_pack(name, allow_import)
    return teacher_in(pack, teaching_task(pack, task, learner), size)


def teaching_task(pack: Pack, task: str | None, learner: str | None) -> str:
    """Without `task`, a pack's only task teaches, or else the one that is named like the `learner`."""
    task = learner if task is None and learner in pack.tasks else task
    require(
        task is not None or len(pack.tasks) == 1,
        f"the teacher's pack has several tasks. Set teacher_task to one of {listing(pack.tasks, 50)}.",
    )
    return pack.tasks[0] if task is None else task


def teacher_in(pack: Pack, task: str, size: int | None) -> Teacher:
    packed = pack.task(task)
    require(packed.as_target().learns, f"{task!r} has learnt no features to teach. Name its base instead.")
    require(
        size in (None, packed.preprocess.size),
        "teacher_size is for a pretrained teacher; a pack has its own.",
    )
    return Teacher(
        pack.network(packed.name), packed.preprocess.input_shape, rival_classes(packed), packed.seal
    )


def rival_classes(task: TaskRecord) -> list[str]:
    """Those over which its logits give a softmax."""
    return task.classes if task.as_target().competes else []


def outside_teacher(
    given: NameOrModule, preprocess: dict[str, Any], classes: list[str] | None, student_size: int
) -> Teacher:
    """A network that is no pack's. Unless it has published weights, its size defaults to the student's."""
    spec = BackboneSpec.of(given, {})
    is_published = spec.family != "module" and not _returns_trained(spec)
    size, mean, std = native_input(spec, pretrained=True)
    size = size if is_published or hasattr(spec.module, "pretrained_cfg") else student_size
    size, mean, std = (
        preprocess.get(key, own) for key, own in (("size", size), ("mean", mean), ("std", std))
    )
    with nullcontext() if is_published else seeded("teacher"):  # A function then teaches as its module does.
        network = build_network(sized(spec, size), pretrained=is_published)
    outputs = trial_pass(spec, network, size).shape[1]
    require_finite(spec, network)
    require(
        classes is None or len(classes) == outputs,
        f"the teacher gives {outputs} outputs, and teacher_classes names {len(classes or ())}.",
    )
    whole = classifier(Standardise(_by_channel(mean), _by_channel(std)), network, nn.Identity())
    teacher = Teacher(whole, (size, size), [composed(str(name)) for name in classes or ()], spec.name)
    said = [classes, mean, std] if classes or preprocess.keys() - {"size"} else None
    is_named = is_published and not said and not spec.published
    return teacher if is_named else replace(teacher, fingerprint=_digest(network, said))


def _returns_trained(spec: BackboneSpec) -> bool:
    """Whether it is a user's function that has no `pretrained` to be asked for its weights with."""
    with suppress(Exception):  # Building it gives the message.
        return (
            spec.family == "factory"
            and "pretrained" not in inspect.signature(pkgutil.resolve_name(spec.name)).parameters
        )
    return False


def _by_channel(value: Any) -> tuple[float, ...]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3) or not all(isinstance(one, int | float) for one in values):
        raise PacklightError(f"a mean or std in teacher_preprocess is one number or three, not {value!r}.")
    return tuple(map(float, values * (3 // len(values))))


def _digest(network: nn.Module, said: object) -> str:
    digest = hashlib.sha256(ascii(said).encode())
    for tensor in state_of(network).values():
        digest.update(raw_bytes(tensor.detach().contiguous()).data)
    return digest.hexdigest()
