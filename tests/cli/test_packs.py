import copy
import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from support import (
    cli,
    command,
    fit,
    fit_args,
    pack_bytes,
    pack_of,
    probe,
    random_pack,
    refusal,
    results,
    write_images,
)
from torch import nn
from torchvision.transforms.functional import to_tensor

from packlight import load_pack
from packlight.networks.backbones import BackboneSpec, build_backbone
from packlight.networks.classifier import Preprocess
from packlight.networks.state import snapshot
from packlight.pack.format import save_pack
from packlight.pack.ledger import whole_pack
from packlight.pack.records import TaskRecord


def printed(capsys):
    captured = capsys.readouterr()
    return [json.loads(line) for line in captured.out.splitlines()], captured.err


@pytest.mark.parametrize("args", [["--help"], ["fit", "--help"], ["inspect", "--help"], ["configs"]])
def test_help_imports_no_torch(args):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "packlight", *args], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "pack" in done.stdout
    assert "packlight.cli.main" in done.stderr
    assert "torch" not in done.stderr


def test_names_survive_an_ascii_terminal(monkeypatch):
    random_pack("pack")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"t\xe4sk 0" in command("inspect", "pack").stdout


def test_inspect(digits_run, capsys):
    assert cli("inspect", digits_run / "pack.safetensors", "--json") == 0
    found, trained = json.loads(capsys.readouterr().out), results(digits_run)
    assert found["tasks"]["b"]["classes"] == ["3", "4"]
    assert found["tasks"]["b"]["top1"] == trained["tasks"]["b"]["top1"]
    assert found["layers"]["block1.conv.weight"] == {"total": 216, "free": 54, "owned": [54, 54, 54]}
    assert found["weights"] == trained["weights"]
    assert cli("inspect", digits_run / "pack.safetensors") == 0
    text = capsys.readouterr().out
    assert pack_of(digits_run).task("c").seal[:12] in text
    assert "702 of 2,808 weights are free" in text


def test_predict_uses_the_tasks_preprocessing_and_goes_on_past_bad_files(capsys):
    write_images("images", "xyz", size=(30, 20))
    shape = {"data.resize": 10, "data.keep_aspect": True, "model.epochs": 8, "data.batch_size": 5}
    fit("run", {"model": "Classifier", "data.tasks": [{"name": "t", "root": "images"}], **shape})
    Path("images/x/2.png").write_bytes(Path("images/x/2.png").read_bytes()[:200])
    Path("empty").mkdir()
    capsys.readouterr()
    assert (
        cli("predict", "run/pack.safetensors", "images", "gone.png", "empty", "--top-k", 2, "--batch-size", 1)
        == 1
    )
    lines, errors = printed(capsys)
    assert all(name in errors for name in ("images/x/2.png", "gone.png", "'empty'"))
    assert [line["path"] for line in lines] == [
        f"images/{c}/{i}.png" for c in "xyz" for i in range(6) if (c, i) != ("x", 2)
    ]
    assert all(line["label"] == Path(line["path"]).parent.name for line in lines)

    assert cli("predict", "run/pack.safetensors", "--task", "t", "images/y/0.png") == 0
    (line,), _ = printed(capsys)
    square = Image.open("images/y/0.png").resize((10, 10), Image.Resampling.BILINEAR, box=(5, 0, 25, 20))
    pixels = torch.tensor(np.asarray(square)[1:9, 1:9]).permute(2, 0, 1)[None] / 255
    logits = pack_of("run").network("t")(pixels) / pack_of("run").task("t").parts["statistics"]["temperature"]
    expected = dict(zip("xyz", logits.softmax(1)[0].tolist(), strict=True))
    assert {entry["label"]: entry["score"] for entry in line["top_k"]} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("test_resnet", timm.create_model),
        ("test_vit", timm.create_model),
        ("deit_tiny_distilled_patch16_224", timm.create_model),
        ("dla46_c", timm.create_model),  # Its classifier is a convolution.
        ("torchvision.models.resnet18", lambda name, **args: torchvision.models.resnet18(**args)),
    ],
)
def test_an_export_loads_strictly_into_the_original(name, make):
    expected = random_pack("pack", spec=BackboneSpec(name), size=32)["täsk 1"]
    assert cli("export", "pack", "--task", "täsk 1", "--out", "out.safetensors") == 0
    with safe_open("out.safetensors", "pt") as file:
        metadata = file.metadata()
    original = make(metadata["architecture"], **json.loads(metadata["arguments"])).eval()
    original.load_state_dict(load_file("out.safetensors"), strict=True)
    preprocess = json.loads(metadata["preprocess"])
    images = torchvision.transforms.Normalize(preprocess["mean"], preprocess["std"])(probe(32))
    torch.testing.assert_close(original(images), expected, rtol=1e-4, atol=1e-4)
    assert json.loads(metadata["classes"]) == ["class 0", "class 1", "class 2"]


@pytest.mark.parametrize("name", ["convnet", "test_vit"])
def test_onnx_runs_any_batch_in_onnxruntime(name, capfd):
    expected = random_pack("pack", spec=BackboneSpec(name), size=32)["täsk 1"]
    assert cli("export", "pack", "--task", "täsk 1", "--out", "out.onnx") == 0
    assert capfd.readouterr() == ("", "Wrote task 'täsk 1' to out.onnx\n")
    session = onnxruntime.InferenceSession("out.onnx")
    for count in (1, 5):
        (found,) = session.run(["logits"], {"images": probe(32)[:count].numpy()})
        np.testing.assert_allclose(found, expected[:count], rtol=1e-4, atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["class 0", "class 1", "class 2"]
    assert json.loads(metadata["preprocess"])["size"] == 32
    assert b"site-packages" not in Path("out.onnx").read_bytes()


def test_int8_is_a_quarter_of_the_size_and_reports_its_agreement(capfd):
    random_pack("pack", tasks=1, spec=BackboneSpec("convnet", {"widths": [64, 128, 128]}), kind="lowrank")
    photos = write_images("photos", ("red", "green", "blue"), count=8, size=(8, 8))
    assert cli("export", "pack", "--out", "int8.onnx", "--int8", photos) == 0
    said = capfd.readouterr().err
    assert re.fullmatch(r"Wrote .* MB, 2\d% of the float file. .* 100.0% of 12 images .*\n", said)
    network, session = load_pack("pack").network("täsk 0"), onnxruntime.InferenceSession("int8.onnx")
    assert Path("int8.onnx").stat().st_size < 0.3 * sum(one.nbytes for one in network.parameters())
    batch = torch.stack([to_tensor(Image.open(path)) for path in photos.glob("*/*")])
    expected = network(batch).detach().numpy()
    (found,) = session.run(["logits"], {"images": batch.numpy()})
    np.testing.assert_allclose(found, expected, atol=0.1 * np.abs(expected).max())
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["class 0", "class 1"]


def pack_of_network(network, monkeypatch):
    """A pack of one task, in which the network's last layer is the head."""
    monkeypatch.setattr("odd_networks.make", lambda: copy.deepcopy(network), raising=False)
    built = build_backbone(BackboneSpec("odd_networks.make"), 8)
    classes, preprocess = list("abc"), Preprocess(8, 8)
    record = TaskRecord("t", classes, preprocess, snapshot(network[-1].state_dict()))
    save_pack(whole_pack(built.spec, built.network, [record]), Path("pack"))
    return "export", "pack", "--allow-import", "--out", "out.onnx", "--int8"


def colour_reader(outlier=0.0):
    """Its logits are an image's mean red, green and blue. An `outlier` takes up the first layer's range."""
    layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 64, 1), nn.Conv2d(64, 64, 1), nn.Linear(64, 3)]
    for layer in layers:
        nn.init.zeros_(layer.bias)
        nn.init.eye_(layer.weight.data.flatten(1))
    layers[0].bias.data[3], layers[1].weight.data[3] = outlier, 0
    return nn.Sequential(*layers[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), layers[3])


def exported_labels(photos):
    batch = torch.stack([to_tensor(Image.open(path)) for path in sorted(photos.glob("*/*"))])
    return onnxruntime.InferenceSession("out.onnx").run(None, {"images": batch.numpy()})[0].argmax(1).tolist()


def test_int8_keeps_sensitive_layers_in_float(capsys, monkeypatch):
    export = pack_of_network(colour_reader(outlier=1e4), monkeypatch)
    assert cli(*export, write_images("photos", "abc", size=(8, 8))) == 0
    assert "2 of 4 layers stay in float" in capsys.readouterr().err
    assert exported_labels(write_images("others", "abc", size=(8, 8), seed=1)) == sorted([0, 1, 2] * 6)


def test_int8_on_images_of_one_class_serves_the_others(monkeypatch):
    """Calibrated on dark red alone, every bright colour would be cut off to the same grey."""
    export, random = pack_of_network(colour_reader(), monkeypatch), np.random.default_rng(0)
    colours = {"dark/a": (90, 0, 0), "bright/a": (220, 130, 130), "bright/b": (130, 220, 130)}
    for folder, colour in colours.items():
        Path(folder).mkdir(parents=True)
        for number in range(40):
            varied = tuple(map(int, colour + random.integers(0, 30, 3)))
            Image.new("RGB", (8, 8), varied).save(f"{folder}/{number}.png")
    assert cli(*export, "dark") == 0
    assert exported_labels(Path("bright")) == [0] * 40 + [1] * 40


@pytest.mark.parametrize("fault", ["every layer", "logits are off"])
def test_a_ruined_int8_network_is_not_written(fault, capsys, monkeypatch):
    torch.manual_seed(0)
    network = colour_reader()
    network[-1].bias.data[0] = 10  # Every image gets this label, so the labels agree.
    if fault == "every layer":
        network[0].bias.data[3] = 1e4  # It reaches the head, which gives it no weight.
        network[1].weight.data[3, 3] = 1
    else:  # Only the half that checks has bright images.
        images = torch.rand(16, 3, 1, 1).expand(-1, -1, 8, 8) * torch.tensor([0.4, 9]).repeat_interleave(
            8
        ).view(-1, 1, 1, 1)
        monkeypatch.setattr("packlight.inference.export.sample_images", lambda *_: images.numpy())
    Path("out.onnx").write_text("an earlier export")
    export = pack_of_network(network, monkeypatch)
    assert fault in refusal(capsys, *export, write_images("photos", "abc", size=(8, 8)))
    assert Path("out.onnx").read_text() == "an earlier export"


def test_int8_refuses_wrong_arguments(capsys):
    random_pack("pack", tasks=1)
    export = ("export", "pack", "--int8", write_images("few", count=3), "--out")
    assert "in .onnx" in refusal(capsys, *export, "out.safetensors")
    shutil.copytree("few/cat", "few/copies")
    assert "8 images or more, and found 6" in refusal(capsys, *export, "out.onnx")
    assert "takes a folder" in refusal(capsys, *export, "out.onnx", "--int8", "absent")
    for name in ("a", "b"):
        Path(f"few/{name}.png").write_text("no image")
    assert "cannot read few/" in refusal(capsys, *export, "out.onnx")
    assert not Path("out.onnx").exists()


def test_wrong_arguments(digits_run, capsys):
    pack = shutil.copy(digits_run / "pack.safetensors", ".")
    assert "It has 'a', 'b', 'c'" in refusal(capsys, "predict", pack, "--task", "z", "x.png")
    assert "Choose one with --task" in refusal(capsys, "export", pack, "--out", "a.onnx")
    assert "cannot use the device" in refusal(
        capsys, "predict", pack, "--task", "a", "--device", "abacus", "x.png"
    )
    assert ".safetensors or .onnx" in refusal(capsys, "export", pack, "--task", "a", "--out", "a.pt")
    assert "would overwrite" in refusal(capsys, "export", pack, "--task", "a", "--out", pack)
    assert pack_bytes(".") == pack_bytes(digits_run)


def test_a_head_that_does_not_fit_the_original_is_refused(capsys):
    random_pack("pack", tasks=1, spec=BackboneSpec("torchvision.models.squeezenet1_1"), size=32)
    assert "Export to .onnx" in refusal(capsys, "export", "pack", "--out", "out.safetensors")


@pytest.mark.parametrize("writes", [8, 9, 10, 11])
def test_a_full_disk_gets_one_message_and_loses_nothing(writes, capsys, monkeypatch, digits_run):
    """These writes are those of one boundary: the pack, the metrics, the results and the checkpoint."""
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left on device" in refusal(capsys, *fit_args("run"))
    assert not list(Path("run").glob(".*"))
    assert cli("fit", "--ckpt_path", "run/last.ckpt") == 0
    assert pack_bytes("run") == pack_bytes(digits_run)
