"""The serving figures of docs/measurements.md: batches of mixed tasks, and the real server.

Tasks have random low-rank factors and gains, at the default rank. `answers` and `servers` give them
statistics too, as `fit` does, each from images of its own kind.
"""

import argparse
import copy
import gc
import io
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread

import numpy as np
import peft
import torch
from timing import DEVICE, alternate, header, row, seconds
from torchvision.transforms.functional import to_pil_image
from urllib3 import encode_multipart_formdata

from packlight.adapters import LowRank
from packlight.data.samples import Samples
from packlight.images.augment import as_batch
from packlight.images.decoding import as_item, scaled_pixels
from packlight.inference.amending import batches_of, measure
from packlight.inference.pack import Pack, load_pack
from packlight.networks.backbones import BackboneSpec, build_backbone, sized
from packlight.networks.classifier import Preprocess
from packlight.networks.stages import before_first_stage
from packlight.networks.state import state_of
from packlight.pack.editing import amended
from packlight.pack.ledger import Ledger
from packlight.pack.records import TaskRecord
from packlight.pack.seal import seal_on_base
from packlight.runs.hardware import keep_freed_memory
from packlight.runs.paths import DEFAULT_ARGS, DEFAULT_BASE, DEFAULT_SIZE
from packlight.training.adapter_choice import default_rank

# The image size, the rounds, and the images in a batch, each of another task. The last is for a GPU.
NETWORKS = {
    "resnet18.a1_in1k": (64, 60, 32),
    DEFAULT_BASE: (DEFAULT_SIZE, 10, 32),
    "vit_base_patch16_224": (224, 10, 256),
}
CLIENTS, MANY = 32, 1000


def random_pack(name: str, size: int, count: int) -> tuple[Pack, int]:
    """A pack of `count` tasks, and their rank."""
    spec = BackboneSpec(name, DEFAULT_ARGS if name == DEFAULT_BASE else {})
    built = build_backbone(sized(spec, size), size, pretrained="." in name)
    early = before_first_stage(built.network.eval(), torch.zeros(1, 3, size, size))
    unadapted = {key for key, own in built.network.named_parameters() if own in early}
    ledger = Ledger(built.spec, built.network)
    ledger.keep_as_base()
    rank = default_rank(state_of(built.network), ledger.weights(), built.features, unadapted)
    weights = {key: own for key, own in ledger.weights().items() if key not in unadapted}
    base, adapter, tasks = ledger.contents(), LowRank(weights, rank), []
    tables = {*adapter.leaves_alone(built.network), *early}
    gains = [key for key, own in built.network.named_parameters() if key in base.shared and own not in tables]
    for number in range(count):
        parts = {
            "state": {key: base.shared[key] + 0.02 * torch.randn_like(base.shared[key]) for key in gains},
            "lowrank": {
                f"{key}/{side}": 0.02 * torch.randn_like(factor, dtype=torch.float16)
                for key, down, up in adapter.factors()
                for side, factor in (("down", down), ("up", up))
            },
        }
        head = {"weight": torch.randn(10, built.features) / built.features**0.5, "bias": torch.zeros(10)}
        task = TaskRecord(f"task{number}", list("0123456789"), Preprocess(size, size), head, parts)
        tasks.append(replace(task, seal=seal_on_base(task, base.base_seal)))
    return Pack(replace(base, tasks=tasks)), rank


def first(pack: Pack, count: int) -> Pack:
    return Pack(replace(pack.contents, tasks=pack.contents.tasks[:count]))


def photo_of(kind: int, size: int) -> bytes:
    """A JPEG of the stripes and colours of this kind of image, under noise of its own."""
    chance = torch.Generator().manual_seed(kind)
    waves, colours = 60 * torch.randn(2, generator=chance), torch.rand(2, 3, 1, 1, generator=chance)
    places = torch.linspace(0, 1, size)
    stripes = (waves[0] * places[:, None] + waves[1] * places + torch.rand(())).sin() / 2 + 0.5
    pixels = colours[0].lerp(colours[1], stripes) + 0.05 * torch.randn(3, size, size)
    to_pil_image(pixels.clamp(0, 1)).save(jpeg := io.BytesIO(), "JPEG")
    return jpeg.getvalue()


@cache
def described(pack: Pack, name: str) -> Pack:
    """Its first tasks, with statistics."""
    size, _, batch = NETWORKS[name]
    pack, labels = first(pack, batch), np.arange(20) % 10
    for kind, task in enumerate(pack.contents.tasks):
        batches = partial(batches_of, [as_item(photo_of(kind, size)) for _ in labels])
        parts = measure(pack, task.name, batches, Samples(labels, labels), torch.device(DEVICE))
        pack = Pack(amended(pack.contents, replace(task, parts=task.parts | parts)))
    return pack


@torch.no_grad()
def answers(pack: Pack, _: int, name: str, __: Path) -> None:
    (size, rounds, batch), few = NETWORKS[name], described(pack, name)
    photos, way = [photo_of(kind, size) for kind in range(batch)], few.preprocess("task0")
    network = few.network("task0").to(DEVICE, memory_format=torch.channels_last)
    predictor = few.predictor(DEVICE)

    def plain() -> None:
        pixels = [scaled_pixels(as_item(one), way) for one in photos]
        network(as_batch(pixels, way).to(DEVICE)).softmax(1).cpu()

    for title, tasks in {"Named": few.tasks, "Unnamed": None}.items():
        ours = partial(predictor.predict, photos, tasks)
        row(f"{title} answers over the plain network", name, alternate(ours, plain, rounds // 2 + 1)[1:])


def random_images(name: str) -> torch.Tensor:
    size, _, batch = NETWORKS[name]
    return torch.rand(batch, 3, size, size, device=DEVICE).contiguous(memory_format=torch.channels_last)


def percentiles(measure: str, name: str, taken: list[float]) -> None:
    median, worst = statistics.median(taken), statistics.quantiles(taken, n=100, method="inclusive")[-1]
    print(
        f"| {measure}, ms | {name} | {1e3 * median:.0f} | 99%: {1e3 * worst:.0f} | {len(taken)} |", flush=True
    )


def held_bytes() -> int:
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter))
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


@torch.no_grad()
def mixing(pack: Pack, rank: int, name: str, _: Path) -> None:
    (_, rounds, batch), images = NETWORKS[name], random_images(name)
    few = first(pack, batch)
    network = pack.network("task0").to(DEVICE, memory_format=torch.channels_last)
    plain, mixed = partial(network, images), partial(few.predictor(DEVICE).logits, images, few.tasks)
    last = few.network(few.tasks[-1]).to(DEVICE)
    torch.testing.assert_close(
        mixed()[-1], last(images[-1:])[0], atol=1e-3 if images.is_cpu else 1e-2, rtol=0
    )
    row("Mixed batch over the plain network", name, alternate(mixed, plain, rounds + 1)[1:])

    layers = [f"backbone.{key.removesuffix('.weight')}" for key in pack.contents.weights]
    peer = peft.get_peft_model(copy.deepcopy(network), peft.LoraConfig(r=rank, target_modules=layers))
    for layer in list(peer.modules()):  # In place of `add_adapter`, which takes minutes for hundreds.
        for table in (*vars(layer).values(), *layer.children()):
            if (
                isinstance(table, dict | torch.nn.ModuleDict)
                and "default" in table
                and table is not layer._modules
            ):
                table.update({task: copy.deepcopy(table["default"]) for task in few.tasks})
    theirs = partial(peer.eval(), images, adapter_names=few.tasks)
    row("PEFT's over the plain network", name, alternate(theirs, plain, rounds // 2 + 1)[1:])


def many(pack: Pack, _: int, name: str, folder: Path) -> None:
    (_, rounds, batch), images = NETWORKS[name], random_images(name)
    few = first(pack, batch)
    mixed = partial(few.predictor(DEVICE).logits, images, few.tasks)
    mixed()
    pack.save(file := folder / "many.safetensors")
    before, predictor = held_bytes(), load_pack(file).predictor(DEVICE)

    def from_many() -> None:
        predictor.logits(images, [f"task{number}" for number in torch.randperm(MANY)[:batch].tolist()])

    row(f"From {MANY:,} tasks over from {batch}", name, alternate(from_many, mixed, rounds + 1)[1:])
    percentiles(f"A batch from {MANY:,} tasks", name, [seconds(from_many) for _ in range(2 * rounds)])
    held, stored = (held_bytes() - before) / 1e6, file.stat().st_size / 1e6
    print(f"| Tensors held for {MANY:,} tasks, MB | {name} | {held:.0f} | the file: {stored:.0f} | 1 |")


@contextmanager
def running(pack: Pack, file: Path) -> Iterator[int]:
    """The port of a server."""
    pack.save(file)
    command = [sys.executable, "-m", "packlight", "serve", str(file), "--port=0", f"--device={DEVICE}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(port[1]) for line in server.stderr if (port := re.search(r"//.*:(\d+)$", line)))
            Thread(target=server.stderr.read, daemon=True).start()  # Or the access log would fill the pipe.
            yield port
        finally:
            server.terminate()


def load(port: int, tasks: list[str], photo: bytes, clients: int, each: int, taken: list[float]) -> None:
    """Every client sends its next request as soon as it has an answer."""
    forms = [encode_multipart_formdata({"image": ("a.jpg", photo), "task": task}) for task in tasks]

    def client(number: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for turn in range(each):
                (body, kind), start = forms[(number + turn) % len(forms)], time.perf_counter()
                connection.request("POST", "/predict", body, {"Content-Type": kind})
                answer = connection.getresponse()
                assert (answer.read(), answer.status)[1] == 200
                taken.append(time.perf_counter() - start)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))


def servers(pack: Pack, _: int, name: str, folder: Path) -> None:
    size, rounds, batch = NETWORKS[name]
    one, few = first(pack, 1), described(pack, name)
    photo, each, busy, idle = photo_of(0, size), max(rounds // 4, 2), list[float](), list[float]()
    with running(one, folder / "one") as one_port, running(few, folder / "few") as few_port:
        alone = partial(load, one_port, one.tasks, photo, CLIENTS, each, [])
        mixed = partial(load, few_port, few.tasks, photo, CLIENTS, each, busy)
        row(f"Requests a second, {batch} tasks over a plain network", name, alternate(alone, mixed, 8)[1:])
        row(f"Requests a second, {batch} tasks", name, [CLIENTS * each / seconds(mixed) for _ in range(3)])
        load(few_port, few.tasks, photo, 1, 100, idle)
    percentiles(f"A request among {CLIENTS} clients", name, busy)
    percentiles("A request alone", name, idle)


PARTS = {part.__name__: part for part in (mixing, many, answers, servers)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS)[:2])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    keep_freed_memory()
    header()
    for name in options.networks:
        size, _, batch = NETWORKS[name]
        pack, rank = random_pack(name, size, MANY if "many" in options.only else batch)
        with tempfile.TemporaryDirectory() as scratch:
            for part in options.only:
                PARTS[part](pack, rank, name, Path(scratch))
