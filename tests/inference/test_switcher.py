import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from support import PACK_KINDS, probe, random_pack

from packlight import PacklightError, load_pack


@pytest.mark.parametrize("kind", PACK_KINDS)
@pytest.mark.parametrize("per_task", [False, True])
def test_switching_in_any_order_gives_each_tasks_logits_in_place(per_task, kind):
    expected = random_pack("pack", tasks=5, per_task=per_task, kind=kind)
    switcher = load_pack("pack").switcher()
    addresses = [tensor.data_ptr() for tensor in switcher.backbone.state_dict().values()]
    for task in random.Random(0).choices(list(expected), k=30):
        assert torch.equal(switcher.select(task)(probe()), expected[task])
        assert len(switcher.classes) == expected[task].shape[1]
    assert [tensor.data_ptr() for tensor in switcher.backbone.state_dict().values()] == addresses
    with pytest.raises(PacklightError, match="no task 'z'"):
        switcher.select("z")


def test_selecting_from_many_threads_leaves_one_whole_task():
    expected = random_pack("pack", tasks=4, kind="lowrank")
    switcher = load_pack("pack").switcher()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(30):
            list(pool.map(switcher.select, [*expected] * 2))
            assert torch.equal(switcher(probe()), expected[switcher.task])


def test_an_interrupted_select_is_made_good_by_the_next(monkeypatch):
    expected = random_pack("pack")
    switcher = load_pack("pack").switcher()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("packlight.inference.switcher.forget", Mock(side_effect=KeyboardInterrupt))
        switcher.select("täsk 0")
    assert torch.equal(switcher.select("täsk 2")(probe()), expected["täsk 2"])


def test_a_switcher_survives_a_change_of_layout_and_dtype():
    expected = random_pack("pack")
    switcher = (
        load_pack("pack").switcher().select("täsk 0").to(torch.float64, memory_format=torch.channels_last)
    )
    torch.testing.assert_close(switcher.select("täsk 2")(probe()).float(), expected["täsk 2"])


def test_a_selected_task_runs_the_operations_of_the_plain_network():
    random_pack("pack")
    pack, images, operations = load_pack("pack"), probe(), []
    for network in (pack.switcher().select("täsk 1"), pack.network("täsk 1")):
        with (
            torch.no_grad(),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            network(images)
        operations.append([event.name for event in profile.events() if event.name.startswith("aten::")])
    assert operations[0] == operations[1] != []
