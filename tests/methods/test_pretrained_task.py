"""A published network becomes the first task, and is pruned with unlabelled images alone."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from support import (
    ON_A_BASE,
    TASKS,
    TRUSTED_CKPT,
    TWO_RANKS,
    cli,
    fit,
    fit_args,
    logits,
    pack_bytes,
    pack_of,
    probe,
    published_net,
    refusal,
    results,
    tiny_vit,
    write_images,
)

from packlight.networks.backbones import BackboneSpec
from packlight.networks.classifier import Standardise, classifier
from packlight.networks.published_head import published_classes
from packlight.networks.taps import tapped
from packlight.packnet import recovering, refitting
from packlight.seeds import generator, seeded


@pytest.fixture
def first():
    return {
        "model.backbone": tiny_vit("vit"),
        "model.backbone_args": ...,
        "model.pretrained_task": {"name": "published", "images": str(write_images("photos", count=16))},
        "data.tasks": TASKS[:2],
        "data.image_size": 16,
    }


def test_refitting_is_least_squares_under_the_mask(monkeypatch):
    monkeypatch.setattr(refitting, "_ITERATIONS", 40)
    layer, chance = torch.nn.Conv2d(2, 3, 3, stride=2, padding=1), generator(0)
    images = torch.randn(6, 1, 8, 8, generator=chance) + 0.3 * torch.randn(6, 2, 8, 8, generator=chance)
    kept = torch.rand(layer.weight.shape, generator=chance) < 0.5
    found = refitting.refitted(
        layer.weight, kept, refitting.input_grams(layer, map(layer, [images]))["weight"]
    )
    patches = torch.nn.functional.unfold(images, 3, padding=1, stride=2).mT.flatten(0, 1)
    damping = (refitting._DAMPING * patches.square().sum(0).mean()).sqrt()
    inputs = torch.cat([patches, damping * torch.eye(18)])
    for row, dense, own in zip(
        found.flatten(1), layer.weight.detach().flatten(1), kept.flatten(1), strict=True
    ):
        torch.testing.assert_close(
            row[own], torch.linalg.lstsq(inputs[:, own], inputs @ dense).solution, atol=1e-4, rtol=0
        )
        assert not row[~own].any()


def test_it_comes_first_with_its_own_head_and_never_changes(first):
    run, alone = fit("run", first), fit("alone", {**first, "data.tasks": TASKS[2:], "model.epochs": 1})
    pack, task = pack_of(run), results(run)["tasks"]["published"]
    assert (pack.tasks, pack.classes("published")) == (["published", "a", "b"], list("01234"))
    assert (task["samples"], task["evaluated_on"]) == (8, "agreement with the dense network")
    assert torch.equal(logits(run, "published", 16), logits(alone, "published", 16))
    shares = {
        key: [float((owners == n).double().mean()) for n in (1, 2, 3)]
        for key, owners in pack.contents.owners.items()
    }
    assert shares.pop("patch_embed.proj.weight") == [1, 0, 0]
    assert all(own == pytest.approx([1 / 2, 1 / 6, 1 / 6], abs=0.001) for own in shares.values())


def test_unpruned_it_is_the_published_network(first):
    run = fit("run", {**first, "model.prune_ratio": [0, 0.5, 0], "model.masks": True})
    published, way = (
        timm.create_model(first["model.backbone"], pretrained=True).eval(),
        pack_of(run).preprocess("published"),
    )
    images = (probe(16) - torch.tensor(way.mean).view(3, 1, 1)) / torch.tensor(way.std).view(3, 1, 1)
    torch.testing.assert_close(logits(run, "published", 16), published(images))
    assert results(run)["tasks"]["published"]["top1"] == 1


def test_it_resumes_exactly_without_its_images(first):
    fit("stopped", {**first, "trainer.max_epochs": 1})
    whole = fit("whole", first)
    shutil.rmtree("photos")
    assert cli("fit", *TRUSTED_CKPT, "stopped/last.ckpt") == 0
    assert pack_bytes("stopped") == pack_bytes(whole)


@pytest.mark.long
def test_two_ranks_get_the_same_first_task(first):
    assert (
        pack_of(fit("two", first | TWO_RANKS)).task("published").seal
        == pack_of(fit("one", first)).task("published").seal
    )


def test_without_images_it_takes_the_runs_own_and_says_so(first, caplog):
    task = results(fit("run", {**first, "model.pretrained_task": {"name": "p"}}))["tasks"]["p"]
    assert task["evaluated_on"].endswith("on the run's images")
    assert "pruned on the run's own" in caplog.text


def test_the_plan_has_it_and_prunes_nothing(first, capsys):
    shutil.rmtree("photos")
    assert cli(*fit_args("run", {**first, "model.prune_ratio": [0.4, 0.75, 0]}), "--plan") == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["pretrained_task"]["prune_ratio"], plan["phases"][1]["prune_ratio"]) == (0.4, 0.75)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.pretrained_task": {"name": "a"}}, "both called 'a'"),
        ({"model.pretrained_task": {"images": "nowhere"}}, "must be a folder"),
        ({"model.pretrained_task": {"images": "vit"}}, "16 images or more"),
        ({"model.pretrained": False}, "needs `pretrained: true`"),
        ({"model.base": True}, "Leave base out"),
        ({"model.prune_ratio": [0.5, 0.5]}, "2 ratios for 3 tasks"),
    ],
)
def test_what_cannot_be_is_refused(first, settings, cause, capsys):
    assert cause in refusal(capsys, *fit_args("run", first | settings))
    assert not Path("run").exists()


def test_imagenets_classes_have_their_names_each_once():
    classes = published_classes(BackboneSpec("resnet10t"), 32)
    assert (classes[1], classes[134], len(set(classes))) == ("goldfish", "crane (134)", 1000)


def test_its_agreement_enters_no_mean(first):
    found = results(fit("run", first))
    assert found["mean_top1"] == pytest.approx(
        (found["tasks"]["a"]["top1"] + found["tasks"]["b"]["top1"]) / 2
    )


def dense_and_pruned():
    with seeded("dense"):
        dense = classifier(
            Standardise((0.5,) * 3, (0.25,) * 3), published_net(True)[:-1], torch.nn.Linear(16, 4)
        )
    pruned = copy.deepcopy(dense.eval())
    kept = {one: one.abs() > one.abs().median() for one in pruned.parameters() if one.ndim == 4}
    for weight, own in kept.items():
        weight.data *= own
    return dense, pruned, kept


def test_recalibration_gives_each_layer_the_dense_ones_mean_and_variance():
    (dense, pruned, _), images, names = dense_and_pruned(), probe(count=32), ["backbone.block3.norm"]

    def moments(network):
        with torch.no_grad(), tapped(network, names) as outputs:
            network(images)
        return torch.stack(torch.var_mean(outputs[names[0]], (0, 2, 3)))

    assert not torch.allclose(moments(pruned), moments(dense), atol=0.01)
    recovering.match_statistics(pruned, dense, images)
    torch.testing.assert_close(moments(pruned), moments(dense), atol=1e-4, rtol=0.02)


def test_teaching_brings_it_closer_on_other_images_and_moves_only_kept_weights():
    (dense, pruned, kept), (unseen, *batches) = dense_and_pruned(), probe(count=400).split(4)
    before = (pruned(unseen) - dense(unseen)).norm()
    recovering.teach(pruned, dense, kept, batches, len(batches))
    assert (pruned(unseen) - dense(unseen)).norm() < 0.95 * before
    assert not any(weight[~own].any() for weight, own in kept.items())


def planned(capsys, settings):
    unset = dict.fromkeys(["model.epochs", "model.retrain_epochs", "data.batch_size"], ...)
    assert cli(*fit_args("run", ON_A_BASE | unset | {"model.base": False} | settings), "--plan") == 0
    return json.loads(capsys.readouterr().out)


def test_the_first_task_keeps_half_of_pretrained_weights_and_smaller_shares_move_faster(capsys):
    plan = planned(capsys, {})
    assert [phase["prune_ratio"] for phase in plan["phases"][1::2]] == pytest.approx([1 / 2, 2 / 3, 1 / 2])
    rates = [phase["groups"]["weights"]["lr"] for phase in plan["phases"]]
    shares = [1, 1 / 2, 1 / 2, 1 / 6, 1 / 3, 1 / 6]
    assert rates == pytest.approx([0.004 / share**0.75 for share in shares], rel=0.05)
    assert plan["norm"] == "per_task"
    assert all(task["fits_head"] for task in plan["tasks"].values())


def test_sgd_trains_everything(capsys):
    phases = planned(capsys, {"model.optimizer": "SGD"})["phases"]
    assert {name for phase in phases for name in phase["groups"]} == {"network"}
