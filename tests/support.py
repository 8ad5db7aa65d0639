"""Small runs through the real command line, and the files that they need."""

import atexit
import copy
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from lightning.fabric.utilities.rank_zero import _get_rank
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from PIL import Image
from safetensors import safe_open
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.models import vgg

import packlight
from packlight.cli.main import main, run
from packlight.images.decoding import scaled_pixels
from packlight.networks.backbones import BackboneSpec, build_backbone, sized
from packlight.networks.builtin import convnet
from packlight.networks.classifier import Preprocess, Standardise, classifier
from packlight.networks.state import snapshot, state_of
from packlight.pack.format import save_pack
from packlight.pack.ledger import Ledger
from packlight.pack.records import TaskRecord
from packlight.pack.stored import Source
from packlight.packnet.bits import to_bits
from packlight.seeds import seeded
from packlight.training.part import BoundaryCallback

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
WIDTHS = [8, 12, 16]
TASKS = [
    {"name": name, "source": "digits", "classes": classes, "per_class": 20}
    for name, classes in {"a": ["0", "1", "2"], "b": ["3", "4"], "c": ["5", "6", "7"]}.items()
]
SMALL = {
    "model.backbone_args": {"widths": WIDTHS},
    "model.epochs": 2,
    "model.retrain_epochs": 1,
    "data.tasks": TASKS,
    "data.image_size": 8,
    "data.batch_size": 16,
    "trainer.accelerator": "cpu",
    "trainer.precision": "32-true",
    "trainer.enable_progress_bar": False,
}
PACK_KINDS = ["owned", "masked", "base", "lowrank"]
VARIABLES = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("tests", "src")),
    "OMP_NUM_THREADS": "1",
}
TRUSTED_CKPT = ("--model.allow_import", "true", "--ckpt_path")  # For one that names a test's own code.
TWO_RANKS = {"trainer.devices": 2, "trainer.strategy": "ddp"}


def flags(settings):
    """Command-line arguments. A setting of `...` is left out."""
    pairs = ((key, value) for key, value in settings.items() if value is not ...)
    return [
        part for k, v in pairs for part in (f"--{k}", str(v) if isinstance(v, str | Path) else json.dumps(v))
    ]


def fit_args(folder, settings=None):
    settings = settings or {}
    first = {key: settings[key] for key in ("config", "model") if key in settings}
    if "model" in first and first["model"] != "PackNetTask":
        first["model.retrain_epochs"] = ...
    return ["fit", *flags({**first, **SMALL, **first, "trainer.default_root_dir": folder, **settings})]


def fit(folder, settings=None):
    """Run a small `packlight fit` in this process, or in one for each rank if it has several."""
    if "trainer.devices" in (settings or {}):
        done = forked(*fit_args(folder, settings), ranks=settings["trainer.devices"])
        assert done.returncode == 0, done.stderr
    else:
        assert main(fit_args(folder, settings)) == 0
    return Path(folder)


def cli(*args):
    return main([str(arg) for arg in args])


def refusal(capsys, *args):
    """The message of a command that must fail with one clear error."""
    capsys.readouterr()
    assert cli(*args) == 1
    error = capsys.readouterr().err
    assert error.count("packlight: error: ") == 1
    assert "Traceback" not in error
    return error


def process_args(*args):
    environment = {**os.environ, **VARIABLES}
    return {"args": [sys.executable, "-m", "packlight", *map(str, args)], "env": environment, "text": True}


def command(*args):
    """The command in a new interpreter, which takes ten seconds to import its libraries."""
    return subprocess.run(**process_args(*args), capture_output=True, timeout=400)


FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preloaded"])


def fork(function, *args):
    """A function of this file in a process of its own, forked from one that has the libraries imported."""
    os.environ |= VARIABLES
    process = FORKS.Process(target=function, args=args)
    process.start()
    return process


def start(*args, output, variables=None):
    """The command in such a process."""
    own = {"PWD": str(Path.cwd()), **(variables or {})}
    return fork(_run_forked, [*map(str, args)], {**os.environ, **VARIABLES, **own}, str(output))


def edit_and_die(args, moment):
    """Run an edit, and kill this process at its n-th read, sync or rename."""
    calls = iter(range(moment, -1, -1))

    def dying(real):
        return lambda *given: real(*given) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)

    Source.read = dying(Source.read)
    os.fsync, os.replace = dying(os.fsync), dying(os.replace)
    cli(*args)


def wait_for(file, process):
    """Wait for a file from a process that was started with the output "log"."""
    while not Path(file).exists():
        assert process.is_alive(), Path("log.stderr").read_text()
        time.sleep(0.05)


def python_fit(folder, ckpt_path=None, **settings):
    """Two tasks of three epochs each, without the command line. Returns the trainer and the module."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    module = packlight.PackNetTask(backbone_args={"widths": WIDTHS}, epochs=2, retrain_epochs=1)
    trainer = Trainer(accelerator="cpu", default_root_dir=folder, **{**quiet, **settings})
    trainer.fit(module, datamodule=two_tasks(), ckpt_path=ckpt_path)
    return trainer, module


def two_tasks():
    return packlight.TaskData(TASKS[:2], image_size=8, batch_size=16)


def logged_in_two_fits(folder, variables):
    os.chdir(folder)
    os.environ.update(variables)
    for epochs, checkpoint in ((1, None), (2, "run/last.ckpt")):
        trainer, _ = python_fit("run", checkpoint, logger=WandbLogger(), max_epochs=epochs)
        trainer.logger.experiment.finish()


def in_workers(strategy, folder):
    """As in a notebook: fit and validate in two workers, and then use the module here."""
    os.environ.pop("MASTER_PORT", None)  # An earlier test may have left one, and still listen on it.
    os.chdir(folder)
    trainer, module = python_fit("run", devices=2, strategy=strategy)
    trainer.validate(module, datamodule=two_tasks(), verbose=False)
    with torch.no_grad():
        torch.save({task: module(probe(), task) for task in "ab"}, "found.pt")


def _run_forked(args, variables, output):
    atexit._clear()  # Those of the parent, which would remove temporary folders that its next fork needs.
    os.environ.clear()
    os.environ.update(variables)
    rank_zero_only.rank = _get_rank() or 0  # Lightning reads it on import.
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{output}.{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(variables["PWD"])
    sys.argv = ["packlight", *args]
    try:
        run()
    finally:
        atexit._run_exitfuncs()  # A forked process would skip them.


def meeting_place():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}


def forked(*args, ranks=1):
    """Like `command`, but quick. Several ranks are started together, as an outside launcher does."""
    each = [{"WORLD_SIZE": str(ranks), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    return together(args, each if ranks > 1 else [{}])


def together(args, each):
    """The command in a process for each of these sets of variables. PWD is its working folder."""
    meeting = meeting_place()
    with tempfile.TemporaryDirectory() as scratch:
        processes = [start(*args, output=f"{scratch}/all", variables=meeting | own) for own in each]
        try:
            for process in processes:
                process.join(200)
        finally:
            for process in processes:
                process.kill()
        printed = [Path(scratch, f"all.{name}").read_text() for name in ("stdout", "stderr")]
    status = next((process.exitcode for process in processes if process.exitcode != 0), 0)
    return subprocess.CompletedProcess(args, status, *printed)


def results(folder, name="results.json"):
    return json.loads(Path(folder, name).read_text())


def pack_of(folder):
    return packlight.load_pack(Path(folder, "pack.safetensors"), allow_import=True)


def version_of(file):
    with safe_open(file, "pt") as pack:
        return json.loads(pack.metadata()["packlight"])["format_version"]


def format_without_familiar(pack):
    """The format that its other contents need."""
    tasks = [task.loaded() for task in pack.contents.tasks]
    tasks = [replace(t, parts={k: own for k, own in t.parts.items() if k != "familiar"}) for t in tasks]
    type(pack)(replace(pack.contents, tasks=tasks)).save("older")
    return version_of("older")


def pack_bytes(folder):
    return Path(folder, "pack.safetensors").read_bytes()


def probe(size=8, count=6):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(folder, task, size=8):
    return pack_of(folder).network(task)(probe(size))


def images_of(samples, pack, task):
    """Samples as the input of a task's network, for a task that crops nothing."""
    pixels = np.stack([scaled_pixels(item, pack.preprocess(task)) for item in samples.items])
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255


def write_images(root, classes=("cat", "dog"), count=6, size=(12, 10), seed=0):
    """Class folders of noisy PNGs, each class with a colour of its own."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = random.integers(0, 90, (size[1], size[0], 3), np.uint8)
            pixels[..., label % 3] += 150
            Image.fromarray(pixels).save(Path(root, name, f"{index}.png"))
    return Path(root)


class Witness(BoundaryCallback):
    """Saves the live backbone and head at the end of each task, on each rank, apart from any pack."""

    def on_task_end(self, module, task):
        head = module.head(module.phase.tasks[-1])
        seen = {"backbone": module.backbone.state_dict(), "head": head.state_dict()}
        if hasattr(module, "ledger"):
            seen["owners"] = module.ledger.owners
        if getattr(module, "mask_scores", None):
            for key, scores in module.mask_scores.layers():
                for name, tensor in module.backbone.state_dict(keep_vars=True).items():  # Tied ones too.
                    if tensor is module.backbone.get_parameter(key):
                        seen["backbone"][name] = tensor.detach() * (scores >= 0)
        for key, down, up in module.low_rank.factors() if hasattr(module, "low_rank") else ():
            weight = module.backbone.get_parameter(key)
            update = torch.einsum("or,r...->o...", up.half().double(), down.half().double()).to(weight.dtype)
            for name, tensor in module.backbone.state_dict(keep_vars=True).items():
                if tensor is weight:
                    seen["backbone"][name] = (weight + update).detach()
        torch.save(seen, Path(module.trainer.default_root_dir, f"{task}-rank{module.global_rank}.pt"))


WITNESS = {"trainer.callbacks": [{"class_path": "support.Witness"}]}


@torch.no_grad()
def witnessed_logits(folder, task, size=8):
    """The logits of a task's live network at the moment when the task was finished."""
    seen = torch.load(Path(folder, f"{task}-rank0.pt"), map_location="cpu")
    network = pack_of(folder).network(task)
    network.backbone.load_state_dict(seen["backbone"])
    network.head.load_state_dict(seen["head"])
    return network(probe(size))


def unchanged(folder, size=8):
    """For each task, whether the pack gives the logits that its live network gave when it was finished."""
    tasks = pack_of(folder).tasks
    return [torch.equal(logits(folder, task, size), witnessed_logits(folder, task, size)) for task in tasks]


class Dawdle(Callback):
    """Waits in the middle of an epoch of the second task until the process is signalled."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.current_epoch == 4 and index == 1 and not Path("waiting").exists():
            Path("waiting").touch()
            while not trainer.received_sigterm:
                time.sleep(0.05)


class SendsNoBuffers(Callback):
    """Fails if DDP has buffers to send before each step."""

    def on_train_batch_end(self, trainer, module, *_):
        assert list(module.buffers()) and not trainer.model.modules_buffers


class NeverWaits(Callback):
    """Makes it an error to wait for the GPU, from an epoch's second step to its last, loading included."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode(0 if trainer.is_last_batch else "error")


def dropout_net():
    """A user's factory with dropout, biases, LayerNorm, tied weights and a layer that is never used."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2))
            self.mix = self.same_mix = nn.Linear(8, 8)
            self.norm, self.spare, self.out = nn.LayerNorm(8), nn.Linear(8, 2), nn.Linear(8, 1000)

        def forward(self, images):
            return self.out(self.norm(self.same_mix(self.mix(self.stem(images).mean((2, 3))).relu())))

    return Net()


DROPOUT_NET = {"model.backbone": "support.dropout_net", "model.backbone_args": ...}


def published_net(pretrained=False, awkward=False):
    """A stand-in for a download: its pretrained weights and statistics are the same every time."""
    with seeded("published" if pretrained else "blank"):
        network = dropout_net() if awkward else convnet(widths=WIDTHS)
        for _ in range(30 * pretrained):
            network(torch.randn(8, 3, 8, 8))
    return network


ON_A_BASE = {
    "model.backbone": "support.published_net",
    "model.backbone_args": ...,
    "model.pretrained": True,
    "model.retrain_epochs": ...,
}


def tiny_vit(folder, **arguments):
    """A timm repository with a ViT of four blocks, for 16 pixels in patches of 4. Returns its name."""
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 4, "num_heads": 2, **arguments}
    with seeded("tiny vit"):
        network = timm.create_model("vit_tiny_patch16_224", num_classes=5, **arguments)
    save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return f"local-dir:{Path(folder).absolute()}"


def slim_vgg16(batch_norm=False):
    """torchvision's VGG-16 with narrow linear layers. The real ones make each checkpoint a gigabyte."""
    features = vgg.make_layers(vgg.cfgs["D"], batch_norm)
    for layer in features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    hidden = nn.Sequential(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Dropout())
    return nn.Sequential(features, hidden, nn.Linear(64, 10))


def slim_vgg16_bn():
    return slim_vgg16(batch_norm=True)


@torch.no_grad()
def add_random_factors(backbone, keys, rank):
    """Add a random low-rank update to these weights, and return its factors as a pack stores them."""
    stored = {}
    for key in keys:
        weight = backbone.get_parameter(key)
        down, up = ((torch.randn(s) / 8).half() for s in ((rank, *weight.shape[1:]), (len(weight), rank)))
        weight += torch.einsum("or,r...->o...", up.double(), down.double()).to(weight.dtype)
        stored |= {f"{key}/down": down, f"{key}/up": up}
    return stored


def random_pack(path, seed=0, tasks=3, spec=None, size=8, per_task=True, dtype=torch.float32, kind="owned"):
    """Write a pack of random weights. Returns each task's logits, taken live when the task was sealed.

    With the kind "masked" its tasks have masks too, with "base" they have masks over a base, with
    "lowrank" they have factors over a base, and with "gains" they share a base with neither.
    """
    torch.manual_seed(seed)
    built = build_backbone(sized(spec or BackboneSpec("convnet", {"widths": [3, 5]}), size), size)
    backbone, expected = built.network.to(dtype).eval(), {}
    ledger, preprocess = Ledger(built.spec, backbone), Preprocess(size, size)
    standardise = Standardise(preprocess.mean, preprocess.std).to(dtype)
    if kind in ("base", "gains", "lowrank"):
        ledger.keep_as_base()
    for number in range(tasks):
        ledger.open_task(inherit_state=per_task)
        for key, tensor in state_of(backbone).items():
            if key in ledger.owners:
                fresh = torch.randn_like(tensor) / tensor[0].numel() ** 0.5
                tensor.data = torch.where(ledger.owners[key] == ledger.current, fresh, tensor.data)
            elif tensor.is_floating_point() and (per_task or not number):
                tensor.data.add_(torch.rand_like(tensor), alpha=0.1)
        if not ledger.base:
            ledger.prune(0.5 + 0.3 * float(torch.rand(())))
        off = (
            {}
            if kind in ("owned", "gains", "lowrank")
            else {k: m & (torch.rand(m.shape) < 0.3) for k, m in ledger.maskable().items()}
        )
        head, name = nn.Linear(built.features, 2 + number, dtype=dtype), f"täsk {number}"
        classes = [f"class {index}" for index in range(2 + number)]
        masks, live = {key: to_bits(flags) for key, flags in off.items()}, copy.deepcopy(backbone)
        parts = {"mask": masks}
        if kind == "lowrank":
            parts["lowrank"] = add_random_factors(live, ledger.owners, rank=1 + number % 3)
        ledger.seal_task(TaskRecord(name, classes, preprocess, snapshot(state_of(head)), parts))
        with torch.no_grad():
            for key, flags in off.items():
                live.get_parameter(key)[flags] = 0
            expected[name] = classifier(standardise, live, head)(probe(size))
    save_pack(ledger.contents(), Path(path))
    return expected
