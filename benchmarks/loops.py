"""What packlight is timed against: a bare PyTorch step, and the loop that people usually write."""

import json
import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timing import DEVICE, seconds
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from packlight.networks.backbones import BackboneSpec, build_backbone
from packlight.networks.builtin import convnet
from packlight.networks.classifier import Pool
from packlight.pack.ledger import Ledger
from packlight.packnet.masks import WeightMasks
from packlight.runs.hardware import default_precision

CLASSES = 10
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
PRECISION = default_precision(DEVICE.type)


def biased_convnet() -> nn.Module:
    """`convnet` with biases in place of BatchNorm. Avalanche needs the one and refuses the other."""
    network = convnet()
    for block in (block for block in network.children() if isinstance(block, nn.Sequential)):
        block.conv.bias, block.norm = nn.Parameter(torch.zeros(block.conv.out_channels)), nn.Identity()
    return network


@dataclass(frozen=True)
class Case:
    """A network, its input, and the length of an epoch."""

    backbone: str
    size: int
    steps: int
    batch: int = 64

    def __str__(self) -> str:
        return f"{self.backbone} at {self.size}"

    @property
    def spec(self) -> BackboneSpec:
        return BackboneSpec(self.backbone, {})

    def network(self) -> nn.Sequential:
        built = build_backbone(self.spec, self.size)
        return nn.Sequential(built.network, Pool(), nn.Linear(built.features, CLASSES)).train().to(DEVICE)

    def resident_batch(self) -> tuple[Tensor, Tensor]:
        images = torch.randn(self.batch, 3, self.size, self.size, device=DEVICE)
        return images, torch.randint(CLASSES, (self.batch,), device=DEVICE)

    def write_images(self, root: Path) -> Path:
        """Class folders of noisy JPEGs: an epoch's worth to train on, and a fifth as many to validate."""
        random, count = np.random.default_rng(0), self.steps * self.batch
        for split, images in (("train", count), ("val", max(count // 5, CLASSES))):
            for index in range(images):
                (folder := root / split / str(index % CLASSES)).mkdir(parents=True, exist_ok=True)
                pixels = random.integers(0, 64, (self.size, self.size, 3), np.uint8) + 20 * (index % CLASSES)
                Image.fromarray(pixels).save(folder / f"{index}.jpg")
        return root

    def flags(self, root: Path, tasks: int, precision: str = PRECISION) -> list[str]:
        """The same network and images for `packlight fit`."""
        return [
            f"--model.backbone={self.backbone}",
            f"--model.lr={SGD['lr']}",
            "--model.recalibrate=false",  # Real phases are long enough to need none.
            f"--data.tasks={json.dumps([{'name': f't{n}', 'root': str(root)} for n in range(tasks)])}",
            f"--data.image_size={self.size}",
            f"--data.batch_size={self.batch}",
            f"--trainer.precision={precision}",
        ]


class BareStep:
    """The limit: a step on a resident batch, in channels-last, with a fused optimiser and no framework."""

    def __init__(self, case: Case) -> None:
        self.case, self.network = case, case.network().to(memory_format=torch.channels_last)
        images, self.labels = case.resident_batch()
        self.images = images.contiguous(memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.network.parameters(), **SGD, fused=True)
        self.masks = WeightMasks()
        self.teacher: nn.Module | None = None

    def with_masks(self) -> "BareStep":
        """As in a task's retraining: half of every layer is held."""
        ledger = Ledger(self.case.spec, self.network[0])
        ledger.open_task(inherit_state=False)
        ledger.prune(0.5)
        self.masks = ledger.masks()
        return self

    def with_teacher(self) -> "BareStep":
        """Also run a second network of the same kind forward."""
        self.teacher = self.case.network().eval().requires_grad_(False).to(memory_format=torch.channels_last)
        return self

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=PRECISION == "bf16-mixed"):
            if self.teacher:
                self.teacher(self.images)
            loss = F.cross_entropy(self.network(self.images), self.labels)
        loss.backward()
        self.masks.mask_gradients()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimizer.step()
        self.masks.restore()


def image_folder(case: Case, root: Path, split: str) -> ImageFolder:
    """packlight's default augmentation, image by image."""
    crop = transforms.RandomCrop(case.size, case.size // 8, padding_mode="reflect")
    augment = [crop, transforms.RandomHorizontalFlip()] if split == "train" else []
    prepare = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    return ImageFolder(root / split, transforms.Compose(augment + prepare))


class PlainLoop:
    """An epoch of the textbook loop, in float32 and without masks. Its workers stay between epochs."""

    def __init__(self, case: Case, root: Path, workers: int) -> None:
        self.network, pinned = case.network(), DEVICE.type == "cuda"
        self.optimizer = torch.optim.SGD(self.network.parameters(), **SGD)
        loading = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": pinned}
        self.loader = DataLoader(image_folder(case, root, "train"), case.batch, shuffle=True, **loading)
        self()

    def __call__(self) -> None:
        for batch in self.loader:
            images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
            self.optimizer.zero_grad()
            F.cross_entropy(self.network(images), labels).backward()
            self.optimizer.step()


class UsualLoop:
    """ImageFolder, DataLoader workers at their best count, float32, and masks by boolean indexing."""

    def __init__(self, case: Case, root: Path) -> None:
        self.case, self.network, self.images = case, case.network(), image_folder(case, root, "train")
        self.optimizer = torch.optim.SGD(self.network.parameters(), **SGD)
        weights = [weight for weight in self.network[0].parameters() if weight.ndim > 1]
        self.held = [(w, torch.rand_like(w) < 0.5, w.detach().clone()) for w in weights]
        self.epoch(0, 1)
        counts = [count for count in (0, 1, 2, 4, 8, 16) if count <= (os.cpu_count() or 1)]
        self.workers = min(counts, key=lambda n: seconds(lambda: self.epoch(n, max(case.steps // 3, 1))))

    def epoch(self, workers: int, steps: int | None = None) -> None:
        loader = DataLoader(
            self.images, self.case.batch, shuffle=True, num_workers=workers, pin_memory=DEVICE.type == "cuda"
        )
        for images, labels in islice(loader, steps):
            self.optimizer.zero_grad()
            F.cross_entropy(self.network(images.to(DEVICE)), labels.to(DEVICE)).backward()
            for weight, held, _ in self.held:
                weight.grad[held] = 0
            nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
            self.optimizer.step()
            for weight, held, values in self.held:
                weight.data[held] = values[held]

    def __call__(self) -> None:
        self.epoch(self.workers)
