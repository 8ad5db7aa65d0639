import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from support import (
    DROPOUT_NET,
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    WITNESS,
    cli,
    fit,
    logits,
    pack_of,
    probe,
    results,
)

import packlight
from packlight.methods.joint import JointTraining
from packlight.methods.lwf import LwF
from packlight.networks.classifier import as_floats

BASELINES = ["ClassifierOnly", "IndividualNetworks", "JointTraining", "LwF", "FineTune"]


def run(folder, method, settings=None):
    return fit(folder, {"model": method, "model.retrain_epochs": 2, **(settings or {})})


def packs(folder):
    return {file.name: file.read_bytes() for file in Path(folder).rglob("*.safetensors")}


def backbone_after(folder, task, rank=0):
    return torch.load(Path(folder, f"{task}-rank{rank}.pt"))["backbone"]


def equal(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("method", BASELINES)
def test_changing_the_class_path_is_all_that_a_comparison_takes(method, digits_run):
    config = yaml.safe_load((digits_run / "config.yaml").read_text())
    config["model"]["class_path"] = f"packlight.{method}"
    Path("x.yaml").write_text(yaml.safe_dump(config))
    assert cli("fit", "--config", "x.yaml", "--trainer.default_root_dir", "run") == 0
    found = results("run")
    assert (found["method"], list(found["tasks"]), found["finished"]) == (method, ["a", "b", "c"], True)
    passes = found["epochs"]["done"] * (3 if method == "JointTraining" else 1)
    assert passes == results(digits_run)["epochs"]["done"]
    assert found["stored_bytes"] == sum(map(len, packs("run").values()))
    assert found["weights"]["free"] == 0
    if method in ("ClassifierOnly", "IndividualNetworks", "JointTraining"):
        assert found["backward_transfer"] == (None if method == "JointTraining" else 0)
    assert cli("test", *TRUSTED_CKPT, "run/last.ckpt") == 0
    for name, task in found["tasks"].items():
        assert results("run", "results-test.json")["tasks"][name]["top1"] == task["top1"]
        assert name in packlight.load_pack(Path("run", task["pack"])).tasks


@pytest.mark.parametrize("method", BASELINES)
def test_resuming_in_another_folder_gives_the_same_packs(method):
    whole = packs(run("whole", method, DROPOUT_NET))
    for epochs in (2, 4) if method == "JointTraining" else (4, 6):
        run(f"to{epochs}", method, {**DROPOUT_NET, "trainer.max_epochs": epochs})
        elsewhere = ["--trainer.default_root_dir", f"from{epochs}"]
        assert cli("fit", *TRUSTED_CKPT, f"to{epochs}/last.ckpt", *elsewhere) == 0
        assert packs(f"from{epochs}") == whole


@pytest.mark.parametrize("method", BASELINES[1:4])
def test_two_ranks_end_alike(method):
    run("run", method, {**WITNESS, **TWO_RANKS, "model.epochs": 2, "data.batch_size": 4})
    last = "all tasks" if method == "JointTraining" else "c"
    assert equal(backbone_after("run", last), backbone_after("run", last, rank=1))
    assert results("run")["finished"]


def test_classifier_only_keeps_the_first_tasks_network_and_fine_tuning_does_not():
    first = logits(fit("first", {"model": "Classifier", "data.tasks": TASKS[:1], "model.epochs": 4}), "a")
    assert torch.equal(logits(run("heads", "ClassifierOnly"), "a"), first)
    assert results("heads")["tasks"]["b"]["top1"] > 0.7
    assert not torch.equal(logits(run("tuned", "FineTune"), "a"), first)
    matrix = results("tuned")["accuracy_matrix"]
    assert matrix["a"]["a"] == results("first")["mean_top1"]
    changes = [matrix["c"][task] - matrix[task][task] for task in "ab"]
    assert results("tuned")["backward_transfer"] == pytest.approx(sum(changes) / 2)


def test_each_individual_network_is_the_classifier_of_its_task():
    tasks = [TASKS[0], {**TASKS[1], "name": "../B"}, {**TASKS[2], "name": "../b"}]
    run("run", "IndividualNetworks", {"data.tasks": tasks})
    assert len(packs("run/packs")) == 3
    alone = fit("alone", {"model": "Classifier", "data.tasks": tasks[2:], "model.epochs": 4})
    pack = packlight.load_pack(Path("run", results("run")["tasks"]["../b"]["pack"]))
    assert pack.tasks == ["../b"]
    assert torch.equal(pack.network("../b")(probe()), logits(alone, "../b"))


def test_joint_training_mixes_tasks_and_scores_each_image_by_its_own_head(monkeypatch):
    loss_terms, sizes = JointTraining.loss_terms, []

    def checked(module, batch):
        terms, features = loss_terms(module, batch), module.embed(as_floats(batch.pixels))
        heads = [head for head, count in zip(module.heads, batch.sizes, strict=True) for _ in range(count)]
        each = [F.cross_entropy(h(f), y) for h, f, y in zip(heads, features, batch.labels, strict=True)]
        torch.testing.assert_close(terms["loss"], torch.stack(each).mean())
        sizes.append(batch.sizes)
        return terms

    monkeypatch.setattr(JointTraining, "loss_terms", checked)
    assert results(run("run", "JointTraining"))["mean_top1"] > 0.75
    assert torch.tensor(sizes).sum(0).tolist() == [4 * 60, 4 * 40, 4 * 60]
    assert any(map(all, sizes))


def test_lwf_trains_the_head_first_then_distils_the_last_tasks_network(monkeypatch):
    run("first", "LwF", {"data.tasks": TASKS[:1]})
    before, loss_terms, seen = pack_of("first").network("a"), LwF.loss_terms, []

    def checked(module, batch):
        terms, images = loss_terms(module, batch), as_floats(batch.pixels)
        if batch.task == "b":
            seen.append(
                (module.phase.name, equal(module.backbone.state_dict(), before.backbone.state_dict()))
            )
        if "old_heads" in terms:
            old, new = (before(images) / 2).softmax(1), (module(images, "a") / 2).softmax(1)
            torch.testing.assert_close(terms["old_heads"], (old * (old / new).log()).sum(1).mean())
            torch.testing.assert_close(terms["loss"], terms["task"] + terms["old_heads"])
        return terms

    monkeypatch.setattr(LwF, "loss_terms", checked)
    run("run", "LwF", {"data.tasks": TASKS[:2]})
    assert seen == [("head", True)] * 3 + [("train", False)] * 9


def test_a_baseline_starts_from_a_pack():
    old = fit("old", {"model": "Classifier", "data.tasks": TASKS[:1]})
    before = logits(old, "a")
    run("run", "ClassifierOnly", {"model.pack": "old/pack.safetensors", "trainer.max_epochs": 1})
    shutil.rmtree(old)
    assert cli("fit", *TRUSTED_CKPT, "run/last.ckpt") == 0
    assert torch.equal(logits("run", "a"), before)
    assert results("run")["epochs"] == {"done": 8, "planned": 8}
