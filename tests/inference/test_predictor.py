import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PACK_KINDS, probe, random_pack

from packlight import PacklightError, load_pack
from packlight.networks.backbones import BackboneSpec


@pytest.mark.parametrize("kind", [*PACK_KINDS, "gains"])
def test_each_row_gets_its_own_tasks_logits_from_many_threads(kind):
    expected = random_pack("pack", tasks=4, kind=kind)
    predictor = load_pack("pack").predictor()
    mixes = [random.Random(seed).choices(list(expected), k=len(probe())) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for tasks, found in zip(
            mixes, pool.map(lambda mix: predictor.logits(probe(), mix), mixes), strict=True
        ):
            torch.testing.assert_close(found, [expected[task][row] for row, task in enumerate(tasks)])


@pytest.mark.parametrize(
    ("spec", "size"),
    [(None, 8), (BackboneSpec("test_vit"), 32), (BackboneSpec("support.dropout_net"), 8)],
    ids=["convnet", "vit", "tied"],
)
def test_tasks_that_differ_only_in_gains_share_one_pass(spec, size):
    expected = random_pack("pack", spec=spec, size=size, kind="gains")
    predictor, tasks, passes = load_pack("pack", allow_import=True).predictor(), [*expected] * 2, []
    predictor._backbone.register_forward_hook(lambda *_: passes.append(1))
    found = predictor.logits(probe(size), tasks)
    torch.testing.assert_close(found, [expected[task][row] for row, task in enumerate(tasks)])
    assert len(passes) == 1


@pytest.mark.parametrize(("tasks", "cause"), [(["täsk 0"], "each of the 6 rows"), (["z"] * 6, "no task 'z'")])
def test_wrong_tasks(tasks, cause):
    random_pack("pack")
    with pytest.raises(PacklightError, match=cause):
        load_pack("pack").predictor().logits(probe(), tasks)
