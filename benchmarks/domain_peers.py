"""What a user would pick in place of packlight. Each trains on a folder, and returns a classifier."""

from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.transforms import v2

from packlight.runs.paths import DEFAULT_BASE, DEFAULT_SIZE

Classify = Callable[[list[Path]], list[str]]
PEFT_BATCH, PEFT_RANK = 8, 4  # As in packlight's default.
_PEFT_STEPS, _PEFT_LR = 200, 1e-3
_FASTAI_EPOCHS, _FASTAI_BATCH = 5, 16  # Its own batch of 64 is more than a task may have.


def labelled(folder: Path) -> dict[Path, str]:
    return {path: path.parent.name for path in sorted(folder.glob("*/*"))}


def read(paths: list[Path], size: int) -> Tensor:
    scaled = (
        Image.open(path).convert("RGB").resize((size, size), Image.Resampling.BICUBIC) for path in paths
    )
    floats = torch.stack([v2.functional.pil_to_tensor(image) for image in scaled]) / 255
    return v2.functional.normalize(floats, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def probe(train: Path, _seed: int) -> Classify:
    """Logistic regression on the frozen base at 224 pixels, with the mean and maximum of three stages."""
    network, images = timm.create_model(DEFAULT_BASE, True, img_size=224).eval(), labelled(train)

    @torch.no_grad()
    def features(paths: list[Path]) -> Tensor:
        rows = []
        for batch in read(paths, 224).split(8):
            maps = network.forward_intermediates(batch, [7, 9, 11], norm=True, intermediates_only=True)
            rows.append(
                torch.cat([pool(own, (2, 3)) for own in maps for pool in (torch.mean, torch.amax)], 1)
            )
        return torch.cat(rows)

    head = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
    head.fit(features(list(images)), list(images.values()))
    return lambda paths: list(head.predict(features(paths)))


def with_peft(classes: int) -> nn.Module:
    """The default base with LoRA on every linear layer of its blocks, and a head that trains."""
    from peft import LoraConfig, get_peft_model

    network = timm.create_model(DEFAULT_BASE, True, img_size=DEFAULT_SIZE, num_classes=classes)
    layers = r"blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc\d)"
    return get_peft_model(network, LoraConfig(r=PEFT_RANK, target_modules=layers, modules_to_save=["head"]))


def peft(train: Path, seed: int) -> Classify:
    """A plain loop on the same base, input, batch and number of steps as packlight's default."""
    torch.manual_seed(seed)
    images = labelled(train)
    classes = sorted(set(images.values()))
    pixels, labels = read(list(images), DEFAULT_SIZE), torch.tensor([*map(classes.index, images.values())])
    network = with_peft(len(classes))
    optimizer = torch.optim.AdamW([one for one in network.parameters() if one.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEFT_LR, total_steps=_PEFT_STEPS)
    shift = v2.RandomCrop(DEFAULT_SIZE, DEFAULT_SIZE // 16, padding_mode="reflect")
    order = torch.cat(
        [torch.randperm(len(labels)) for _ in range(_PEFT_STEPS * PEFT_BATCH // len(labels) + 1)]
    )
    for rows in order.split(PEFT_BATCH)[:_PEFT_STEPS]:
        optimizer.zero_grad()
        logits = network(torch.stack([shift(image) for image in pixels[rows]]))
        F.cross_entropy(logits, labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    network.eval()
    return lambda paths: [classes[number] for number in network(read(paths, DEFAULT_SIZE)).argmax(1)]


def fastai(train: Path, seed: int) -> Classify:
    """`fine_tune` with its defaults on ResNet-18 at 224 pixels, as in fastai's first lesson."""
    from fastai.vision.all import ImageDataLoaders, Resize, set_seed, vision_learner

    set_seed(seed)
    images = labelled(train)
    options = {"valid_pct": 0, "item_tfms": Resize(224, "squish"), "bs": _FASTAI_BATCH, "num_workers": 0}
    loaders = ImageDataLoaders.from_lists(train, list(images), list(images.values()), **options)
    learner = vision_learner(loaders, "resnet18.a1_in1k")
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(_FASTAI_EPOCHS)
    network = learner.model.eval()
    return lambda paths: [
        loaders.vocab[number] for number in network(loaders.test_dl(paths).one_batch()[0]).argmax(1)
    ]


PEERS = {"probe": probe, "peft": peft, "fastai": fastai}
