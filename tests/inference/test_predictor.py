import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PACK_KINDS, probe, random_pack
from torch import nn

from packlight import PacklightError, load_pack, merge
from packlight.inference import shared_backbone
from packlight.networks.backbones import BackboneSpec

SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2, "img_size": 16}
LEVIT = {"embed_dim": [16, 32], "depth": [1, 1], "num_heads": [1, 2], "key_dim": 16, "img_size": 32}
TORCH_VIT = {"image_size": 8, "patch_size": 4, "num_layers": 1, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 8}
# Each with its image size, and whether tasks can share a pass of it.
BACKBONES = {
    "convnet": (None, 8, True),
    "resnet": (BackboneSpec("test_resnet"), 32, True),
    "vit": (BackboneSpec("test_vit"), 32, True),
    "convnext": (BackboneSpec("test_convnext"), 32, True),
    "group-norm": (BackboneSpec("test_efficientnet_gn"), 32, True),
    "tied": (BackboneSpec("support.dropout_net"), 8, True),
    "grouped": (BackboneSpec("odd_networks.grouped_net"), 8, True),
    "windows": (BackboneSpec("odd_networks.windows_net"), 8, True),
    "rows-second": (BackboneSpec("odd_networks.rows_second_net"), 8, False),
    "attention": (BackboneSpec("torchvision.models.VisionTransformer", TORCH_VIT), 8, False),
    "swin": (BackboneSpec("swin_tiny_patch4_window7_224", SWIN), 16, False),
    "levit": (BackboneSpec("levit_128s", LEVIT), 32, False),
}


def assert_rows(found, expected, tasks):
    wanted = [expected[task][row] for row, task in enumerate(tasks)]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def counted_passes(predictor):
    passes = []
    predictor._backbone.network.register_forward_hook(lambda *_: passes.append(1))
    return passes


@pytest.mark.parametrize("backbone", ["convnet", "vit"])
@pytest.mark.parametrize("kind", [*PACK_KINDS, "gains"])
def test_each_row_gets_its_own_tasks_logits_from_eight_threads(kind, backbone):
    spec, size, _ = BACKBONES[backbone]
    random_pack("pack", tasks=4, spec=spec, size=size, kind=kind)
    pack = load_pack("pack")
    expected = {task: pack.network(task)(probe(size)).detach() for task in pack.tasks}
    predictor = pack.predictor()
    mixes = [random.Random(seed).choices(pack.tasks, k=len(probe())) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda mix: predictor.logits(probe(size), mix), mixes))
    for tasks, found in zip(mixes, answers, strict=True):
        assert_rows(found, expected, tasks)
    held = predictor._backbone.network.state_dict()
    assert all(
        torch.equal(held[key], base) for key, base in (pack.contents.weights | pack.contents.shared).items()
    )


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("kind", ["gains", "lowrank"])
def test_tasks_share_one_pass_where_the_backbone_allows_it(kind, backbone):
    spec, size, mixes = BACKBONES[backbone]
    random_pack("pack", spec=spec, size=size, kind=kind)
    pack = load_pack("pack", allow_import=True)
    expected = {task: pack.network(task)(probe(size)).detach() for task in pack.tasks}
    predictor, tasks = pack.predictor(), pack.tasks * 2
    assert_rows(predictor.logits(probe(size)[:1], tasks[:1]), expected, tasks[:1])
    passes = counted_passes(predictor)
    assert_rows(predictor.logits(probe(size), tasks), expected, tasks)
    assert len(passes) == (1 if mixes else 3)


def test_only_tasks_with_masks_take_a_pass_of_their_own():
    packs, expected = [], {}
    for kind in ("lowrank", "gains", "base"):
        expected[kind] = random_pack(kind, tasks=1, kind=kind)["täsk 0"]
        packs.append(load_pack(kind).renamed("täsk 0", kind))
    predictor, tasks = merge(packs).predictor(), [*expected] * 2
    predictor.logits(probe(), tasks)
    passes = counted_passes(predictor)
    assert_rows(predictor.logits(probe(), tasks), expected, tasks)
    assert len(passes) == 2


def bytes_of_tensors():
    gc.collect()
    storages = [
        one.untyped_storage() for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter)
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(("kind", "copies"), [("lowrank", 1), ("base", 3)])
def test_memory_is_one_base_the_tasks_and_a_bounded_cache(kind, copies, monkeypatch):
    monkeypatch.setattr(shared_backbone, "_CACHE_BYTES", 0)  # It then keeps two tasks.
    tasks = list(
        random_pack("pack", tasks=6, spec=BackboneSpec("convnet", {"widths": [128, 256]}), kind=kind)
    )
    before = bytes_of_tensors()
    predictor = load_pack("pack").predictor()
    predictor.logits(probe(), tasks)
    base = sum(tensor.nbytes for tensor in predictor._backbone.network.parameters())
    assert copies <= (bytes_of_tensors() - before) / base < copies + 0.5


@pytest.mark.parametrize(("tasks", "cause"), [(["täsk 0"], "each of the 6 rows"), (["z"] * 6, "no task 'z'")])
def test_wrong_tasks(tasks, cause):
    random_pack("pack")
    with pytest.raises(PacklightError, match=cause):
        load_pack("pack").predictor().logits(probe(), tasks)
