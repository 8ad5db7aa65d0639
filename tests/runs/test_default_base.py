"""Tasks that are given as paths train on a pretrained base, unless a setting names another start."""

import os

import pytest
import timm
from huggingface_hub.errors import LocalEntryNotFoundError
from support import refusal, write_images

from packlight.cli.training import read_flags
from packlight.runs.config import Config
from packlight.runs.paths import with_tasks

DINO = "vit_small_patch14_dinov2.lvd142m"


def start_of(settings):
    config = Config(settings)
    return config.model["backbone"], config.data["image_size"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("birds", (DINO, 112)),
        (f"birds --model.backbone {DINO}", (DINO, 112)),
        ("birds --data.image_size 224", (DINO, 224)),
        ("birds --model IndividualNetworks", (DINO, 112)),
        ("birds --model.backbone resnet18.a1_in1k", ("resnet18.a1_in1k", None)),
        ("birds --config fast", ("convnext_tiny.fb_in22k", 96)),
        ("birds --config folders", ("convnet", 32)),
        ("birds --config from-scratch", (None, None)),
        ("birds --model.pretrained false", (None, None)),
        ("birds --model.pack pack.safetensors", (None, None)),
        ("birds --ckpt_path last.ckpt", (None, None)),
        ("birds --model BNReference", (None, None)),
        ("", (None, None)),
    ],
)
def test_the_backbone_and_its_size(flags, expected):
    assert start_of(read_flags(flags.split(), takes_paths=True)) == expected


@pytest.mark.parametrize(
    "given", ["--model.backbone_args {drop_rate:0.1}", "--model.backbone_args.drop_rate 0.1"]
)
def test_arguments_join_those_of_the_default_base(given):
    flag, value = given.split()
    arguments = Config(read_flags(["birds", flag, value.replace(":", ": ")], True)).model["backbone_args"]
    assert (arguments["drop_rate"], arguments["stages"]) == (0.1, [3, 7, 11])


def test_the_digits_download_nothing():
    assert start_of(with_tasks([], {"name": "digits", "source": "digits"})) == (None, None)


def test_a_config_may_come_through_a_pipe():
    out, into = os.pipe()
    os.write(into, b"data: {image_size: 56}")
    os.close(into)
    assert start_of(read_flags(["birds", "--config", f"/dev/fd/{out}"], takes_paths=True)) == (DINO, 56)
    os.close(out)


def test_without_a_connection_the_error_says_what_to_download(capsys, monkeypatch):
    def offline(name, pretrained=False, **arguments):
        if pretrained:
            raise LocalEntryNotFoundError("no connection")
        return real(name, **arguments)

    real = timm.create_model
    monkeypatch.setattr(timm, "create_model", offline)
    error = refusal(capsys, "fit", write_images("birds"), "--out", "run")
    assert f"`hf download timm/{DINO}`" in error
    assert "image_size" not in error
