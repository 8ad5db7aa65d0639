"""macOS and Windows spawn their workers. Windows also lacks POSIX calls, and replaces no open file."""

import json
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from recipes import PACKS
from support import TRUSTED_CKPT, VARIABLES, fit, fit_args, pack_bytes, pack_of, write_images

from packlight import TaskData
from packlight.data.batches import Batches, Shard, plan_training
from packlight.data.datamodule import TaskInfo
from packlight.networks.classifier import Preprocess


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.long
def test_commands_work_as_on_windows():
    pets = {"name": "pets", "root": str(write_images("pets", count=20))}
    settings = {**PACKS["lowrank"], "data.tasks": [pets, {**pets, "name": "more"}], "model.epochs": 1}
    one_task = {"data.tasks": [pets], "model.epochs": 1, "model.retrain_epochs": 0, "data.batch_size": 16}
    streamed = {**one_task, "data.memory_gb": 0, "data.workers": 1}
    pack = "run/pack.safetensors"
    commands = [
        fit_args("run", {**settings, "trainer.max_epochs": 1}),
        ["fit", *TRUSTED_CKPT, "run/last.ckpt"],
        ["calibrate", pack, "--task", "pets", "pets", "--out", pack, "--allow-import"],
        ["rename", pack, "--task", "more", "--to", "other", "--out", pack],
        ["merge", pack, pack, "--replace", "--out", pack],
        ["remove", pack, "--task", "pets", "--out", pack],
        fit_args("streamed", streamed),
        [*fit_args("jobs", settings), "--jobs", "2"],
    ]
    program = [sys.executable, "-m", "like_windows", json.dumps(commands)]
    done = subprocess.run(program, env=os.environ | VARIABLES, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[0, 0, 0, 0, 0, 0, 0, 1]"], done.stderr
    assert "does not work on Windows" in done.stderr
    assert pack_of("run").tasks == ["other"]
    assert pack_bytes("streamed") == pack_bytes(fit("held", one_task))


def test_a_spawned_worker_gets_lambdas_and_many_batches_without_file_descriptors():
    images = torch.rand(600, 3, 8, 8)

    class Own(torch.utils.data.Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return images[index], index % 2

    data = TaskData(
        [{"name": "own", "train": Own()}], augment=lambda image: image.rotate(90), memory_gb=0, disk_gb=0
    )
    data = pickle.loads(ForkingPickler.dumps(data))  # As a rank gets it.
    data.serve(None, {"own": TaskInfo(["0", "1"], Preprocess(8, 8))})
    data.stores.open("train")
    task = data.tasks["own"]
    loading = Batches(plan_training({"own": (task.stores["train"], task.augment)}, 2, Shard(), ("key",)), 1)
    sent = bytes(ForkingPickler.dumps(loading))
    assert not loading._plans[0][0].labels.is_shared()
    assert len(sent) < 2 * images.nbytes
    assert torch.equal(pickle.loads(sent)[7].pixels, loading[7].pixels)
