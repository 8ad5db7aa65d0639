"""The programs and configs as the manual of 8ff319b shows them, with smaller networks and lengths."""

import json
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from PIL import Image
from support import ON_A_BASE, cli, flags, published_net, results, write_images
from torchvision.transforms import v2

import packlight

SHORT = flags({**ON_A_BASE, "model.epochs": 1, "data.image_size": 8, "trainer.enable_progress_bar": False})
MINE = "runs/mine/pack.safetensors"


def lay_out(*tasks):
    for number, task in enumerate(tasks):
        for split in ("train", "val"):
            write_images(f"data/{task}/{split}", ["jay", "owl"], seed=2 * number + (split == "val"))


def test_the_commands_and_the_python_pages_inference_editing_and_reports():
    lay_out("birds", "cars", "flowers")
    tasks = "[{name: birds, root: data/birds}, {name: cars, root: data/cars}]"
    assert cli("fit", *SHORT, "--trainer.default_root_dir", "runs/mine", "--data.tasks", tasks) == 0
    later = ["fit", *SHORT, "--model.pack", MINE, "--data.tasks"]
    assert (
        cli(*later, "[{name: flowers, root: data/flowers}]", "--trainer.default_root_dir", "runs/second") == 0
    )
    update = ["[{name: birds, root: data/birds}]", "--model.update", "[birds]"]
    assert cli(*later, *update, "--trainer.default_root_dir", "runs/third") == 0
    assert (
        results("runs/third")["tasks"]["birds"]["before_update"]
        == results("runs/mine")["tasks"]["birds"]["top1"]
    )

    pack, images = packlight.load_pack(MINE, allow_import=True), torch.rand(2, 3, 8, 8)
    assert (pack.tasks, pack.classes("birds"), pack.preprocess("birds").size) == (
        ["birds", "cars"],
        ["jay", "owl"],
        8,
    )
    logits = pack.network("birds")(images)
    assert torch.equal(pack.switcher().to("cpu").select("birds")(images), logits)
    predictor, photo = pack.predictor(device="cpu"), Path("data/birds/val/jay/0.png")
    torch.testing.assert_close(
        predictor.logits(images, ["birds", "cars"])[0], logits[0], atol=1e-4, rtol=1e-4
    )
    lines = predictor.predict([str(photo), photo.read_bytes(), Image.open(photo)], task="birds")
    assert len({line["label"] for line in lines}) == 1

    pack.verify()
    pack.without("cars").save("birds")
    pack.only("cars").without_base().save("cars")
    both = [packlight.load_pack(name) for name in ("birds", "cars")]
    packlight.merge(both, replace=False).renamed("birds", "garden-birds").save("merged")
    assert packlight.load_pack("merged").tasks == ["garden-birds", "cars"]

    from packlight.report import figures, tables
    from packlight.report.runs import load_run, load_runs

    assert len(tables.methods_table(load_runs("runs"))) == 3
    assert figures.ownership_figure(load_run("runs/mine")).axes
    assert len(tables.classes_table(load_run("runs/mine"), "birds")) == 2
    assert list(load_run("runs/mine").curves()["task"]) == ["birds", "cars"]


def test_the_python_pages_training_and_checkpoints():
    lay_out("birds")
    data = packlight.TaskData([{"name": "birds", "root": "data/birds"}], image_size=8)
    trainer = Trainer(default_root_dir="runs/mine")
    trainer.fit(packlight.PackNetTask(norm="per_task", epochs=1, retrain_epochs=1), data)
    module, images = (
        packlight.PackNetTask.load_from_checkpoint("runs/mine/last.ckpt").eval(),
        torch.rand(2, 3, 8, 8),
    )
    torch.testing.assert_close(module(images, "birds"), packlight.load_pack(MINE).network("birds")(images))
    assert trainer.test(module, data)[0]["test_top1"] == results("runs/mine")["mean_top1"]
    assert trainer.predict(module, data)[0]["birds"].shape == (12, 2)


def test_the_python_pages_own_objects():
    images, labels, module = torch.rand(12, 3, 8, 8), [0, 1] * 6, published_net(pretrained=True)
    dataset = torch.utils.data.TensorDataset(images[:8], torch.tensor(labels[:8]))
    task = {"name": "birds", "train": dataset, "val": (images[8:], labels[8:]), "classes": ["jay", "owl"]}
    data = packlight.TaskData([task], image_size=8, augment=v2.RandAugment())
    Trainer(default_root_dir="runs/mine").fit(
        packlight.PackNetTask(backbone=module, pretrained=True, epochs=1), data
    )
    assert packlight.load_pack(MINE, backbone=module).classes("birds") == ["jay", "owl"]


def test_the_data_and_distillation_pages_configs(capsys):
    Path("my.yaml").write_text("""
model:
  class_path: packlight.PackNetTask
  init_args:
    overrides: [{task: pets, phase: train, epochs: 20}]
    teachers:
      - {teacher: self}                                     # every task
data:
  root: images              # tasks' roots are relative to this
  image_size: 64
  tasks:
    - {name: birds, root: birds, unlabelled: more-birds}
    - {name: pets, root: animals, classes: [cat, dog], per_class: 100}
    - {name: digits, source: digits, split: 2}
""")
    for seed, folder in enumerate(("birds", "more-birds", "animals")):
        write_images(f"images/{folder}", ["cat", "dog", "emu"], seed=seed)
    assert cli("fit", "--config", "my.yaml", "--plan") == 0
    plan = json.loads(capsys.readouterr().out)
    assert list(plan["tasks"]) == ["birds", "pets", "digits-1", "digits-2"]
    assert (plan["tasks"]["pets"]["classes"], plan["phases"][2]["epochs"]) == (["cat", "dog"], 20)
    assert {task["teacher"]["name"] for task in plan["tasks"].values()} == {"self"}
