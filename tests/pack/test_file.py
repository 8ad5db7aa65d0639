import itertools
import json
import pickle
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load, load_file, save_file
from sklearn.datasets import load_digits
from support import PACK_KINDS, ROOT, TASKS, cli, fit, logits, pack_of, probe, random_pack, refusal, results

from packlight import PacklightError, load_pack
from packlight.networks.backbones import BackboneSpec
from packlight.pack import format as file
from packlight.pack import seal, stored

PACK = Path("pack.safetensors")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def all_logits(pack):
    with torch.no_grad():
        return {task: pack.network(task)(probe()) for task in pack.tasks}


@pytest.mark.parametrize("seed", range(16))
def test_random_packs_round_trip(seed):
    kind, dtype = PACK_KINDS[seed // 4], DTYPES[seed % 4]
    expected = random_pack(PACK, seed, tasks=1 + seed, per_task=seed % 3 > 0, dtype=dtype, kind=kind)
    pack = load_pack(PACK)
    torch.testing.assert_close(all_logits(pack), expected, rtol=0, atol=0)
    file.save_pack(pack.contents, Path("again"))
    assert Path("again").read_bytes() == PACK.read_bytes()


@pytest.mark.parametrize("seed", range(4))
def test_damage_gives_a_refusal_or_the_same_logits(seed):
    expected, chance = random_pack(PACK, seed, kind=PACK_KINDS[seed % 3]), random.Random(seed)
    sound, classes, refusals = PACK.read_bytes(), [load_pack(PACK).classes(task) for task in expected], 0
    for _ in range(250):
        damaged, at = bytearray(sound), chance.randrange(len(sound))
        match chance.randrange(5):
            case 0:
                del damaged[at : at + chance.choice([1, len(sound)])]
            case 1:
                damaged[at : at + 4] = chance.randbytes(4)
            case _:
                damaged[at] ^= 1 << chance.randrange(8)
        PACK.write_bytes(damaged)
        try:
            pack = load_pack(PACK)
            pack.verify()
        except PacklightError as error:
            assert str(PACK) in str(error)
            refusals += 1
        else:
            torch.testing.assert_close(all_logits(pack), expected, rtol=0, atol=0)
            assert [pack.classes(task) for task in pack.tasks] == classes
    assert refusals > 200  # Free weights and padding are the only bytes that do not matter.


@pytest.mark.parametrize("kind", PACK_KINDS)
@pytest.mark.parametrize("tasks", [1, 4])
def test_the_reader_in_the_docs_agrees(tasks, kind, monkeypatch):
    monkeypatch.setattr(seal, "_CHUNK", 50)  # Several chunks a layer.
    random_pack(PACK, tasks=tasks, kind=kind)
    reader, pack = {}, load_pack(PACK)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/pack-format.md").read_text(), re.DOTALL)[1], reader)
    for name, (_, state, head) in zip(pack.tasks, reader["read_tasks"](PACK), strict=True):
        read = [{key: torch.tensor(array) for key, array in part.items()} for part in (state, head)]
        torch.testing.assert_close(read, [pack.state(name), pack.task(name).head], rtol=0, atol=0)


def rewritten(change):
    """A copy of the pack after `change(tensors, manifest)`, with a checksum that fits its manifest."""
    with safe_open(PACK, "pt") as opened:
        tensors, manifest = (
            {k: v.clone() for k, v in load_file(PACK).items()},
            json.loads(opened.metadata()["packlight"]),
        )
    change(tensors, manifest)
    text = json.dumps(manifest)
    save_file({**tensors, "checksum": file._checksum(text)}, "changed", {"packlight": text})
    return "changed"


@pytest.mark.parametrize("tensor", ["task2/mask", "task2/head", "weights/block2.conv.weight"])
def test_seals_cover_the_masks_and_the_base(tensor):
    random_pack(PACK, kind="base")
    changed = rewritten(lambda tensors, _: tensors[tensor].view(-1).view(torch.uint8)[-1:].bitwise_xor_(1))
    with pytest.raises(PacklightError, match=f"seal of task 'täsk {int('task' in tensor)}' is broken"):
        load_pack(changed).network("täsk 1")


def test_one_task_is_opened_without_the_others_and_a_damaged_one_can_be_removed(capsys, monkeypatch):
    expected = random_pack(PACK, tasks=5, kind="base")
    changed = rewritten(lambda tensors, _: tensors["task2/state"].zero_())
    read, spans = stored.Source.read, set()
    monkeypatch.setattr(stored.Source, "read", lambda self, span: spans.add(span) or read(self, span))
    assert torch.equal(load_pack(changed).network("täsk 3")(probe()), expected["täsk 3"])
    assert len(spans) == 2 + 3  # The header in two reads, and a head, gains and a mask.
    assert "seal of task 'täsk 1' is broken" in refusal(capsys, "inspect", changed)
    assert "is broken" in refusal(capsys, "remove", changed, "--task", "täsk 0", "--out", "mended")
    assert cli("remove", changed, "--task", "täsk 1", "--out", "mended") == cli("inspect", "mended") == 0


def test_an_open_pack_outlives_its_file_and_can_be_pickled():
    expected = random_pack(PACK, kind="base")
    pack = load_pack(PACK)
    random_pack(PACK, seed=1, kind="base")
    for opened in (pack, pickle.loads(pickle.dumps(pack))):
        torch.testing.assert_close(all_logits(opened), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["owned", "lowrank"])
def test_a_pack_that_is_copied_over_while_it_is_read_is_right_or_refused(kind, monkeypatch):
    def overwriting(real):
        def read(*given):
            if next(reads) == moment:
                PACK.write_bytes(content)
            return real(*given)

        return read

    expected = random_pack("old", kind=kind)
    random_pack("new", seed=1, kind=kind)
    old, new, refusals = Path("old").read_bytes(), Path("new").read_bytes(), 0
    for name in ("read", "read_tensor"):
        monkeypatch.setattr(stored.Source, name, overwriting(getattr(stored.Source, name)))
    for moment, content in itertools.product(range(2, 60, 3), [b"", new[: len(new) // 2], new]):  # noqa: B007
        PACK.write_bytes(old)
        reads = itertools.count()
        try:
            torch.testing.assert_close(all_logits(load_pack(PACK)), expected, rtol=0, atol=0)
        except PacklightError as error:
            assert str(PACK) in str(error)
            refusals += 1
    assert refusals


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pack_is_never_mapped_into_memory(monkeypatch):
    random_pack(PACK)
    checksum, maps = file._checksum, []
    monkeypatch.setattr(
        file, "_checksum", lambda text: maps.append(Path("/proc/self/maps").read_text()) or checksum(text)
    )
    load_pack(PACK)
    assert maps and str(PACK.resolve()) not in "".join(maps)


def test_tensors_of_every_dtype_are_read_as_safetensors_reads_them():
    random_pack(PACK)
    extra = {
        f"shared/{dtype} {shape}": (9 * torch.rand(shape)).to(dtype)
        for dtype in file._DTYPES.values()
        for shape in [(), (0, 2), (3, 2)]
    }
    changed = Path(rewritten(lambda tensors, _: tensors.update(extra)))
    theirs, ours = load_file(changed), file._read(changed, keep_open=False).shared
    for name in extra:
        own = ours[name.removeprefix("shared/")]
        assert (own.dtype, own.tolist()) == (theirs[name].dtype, theirs[name].tolist())


def test_a_cut_pack_is_refused_at_once_and_is_still_no_place_for_an_export(capsys):
    random_pack(PACK, kind="base")
    Path("cut.safetensors").write_bytes(PACK.read_bytes()[:-1])
    with pytest.raises(PacklightError, match="bytes, and its header describes"):
        load_pack("cut.safetensors")
    assert "is a pack" in refusal(capsys, "export", PACK, "--task", "täsk 0", "--out", "cut.safetensors")


def test_a_part_that_this_version_does_not_know_is_refused():
    random_pack(PACK, kind="base")
    with pytest.raises(PacklightError, match=r"'täsk 2' .* has the part or target 'prompt'.* Upgrade"):
        load_pack(rewritten(lambda _, manifest: manifest["tasks"][2]["parts"].append("prompt")))


def test_a_mask_costs_a_bit_a_weight():
    random_pack(PACK, tasks=4, spec=BackboneSpec("convnet"), kind="base")
    weights = sum(weight.numel() for weight in load_pack(PACK).contents.weights.values())
    masks = [load(part.numpy().tobytes()) for key, part in load_file(PACK).items() if key.endswith("/mask")]
    assert sum(bits.nbytes for mask in masks for bits in mask.values()) == 4 * weights / 8
    assert not any(key.startswith("owners") for key in load_file(PACK))
    assert PACK.stat().st_size < 1.2 * 4 * weights


def test_a_resnet50_pack_of_four_tasks_is_small(capsys):
    random_pack(PACK, tasks=4, spec=BackboneSpec("resnet50"), size=32, per_task=False)
    assert cli("inspect", PACK, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    backbone, heads = 4 * 23_508_032, 4 * 2049 * (2 + 3 + 4 + 5)
    assert found["weights"]["free"] > 0  # Five owners, so three bits a weight.
    assert found["stored_bytes"] == PACK.stat().st_size <= 1.12 * backbone + heads
    assert found["separate_networks_bytes"] == pytest.approx(4 * backbone + heads, rel=0.003)


def test_foreign_and_newer_files_are_named_as_such(capsys, monkeypatch, digits_run):
    save_file({"weight": torch.zeros(2)}, "foreign.safetensors")
    Path("empty").touch()
    Path("huge").write_bytes((65 << 20).to_bytes(8, "little") + b"{")
    with monkeypatch.context() as patch:
        patch.setattr(file, "oldest_format", lambda _: file.FORMAT_VERSION + 1)
        random_pack("newer")
    causes = {
        "foreign.safetensors": "not a pack",
        "empty": "not a pack",
        digits_run / "last.ckpt": "not a pack",
        digits_run: "pack.safetensors inside it",
        "huge": "limit of 64 MiB",
        "newer": "Upgrade packlight",
        "missing": "No such file",
    }
    for path, cause in causes.items():
        assert cause in refusal(capsys, "inspect", path)
    assert "not a checkpoint" in refusal(capsys, "test", "--ckpt_path", "foreign.safetensors")


def resealed(spec):
    random_pack(PACK)
    contents = load_pack(PACK).contents
    contents.spec = spec
    for task, fresh in zip(contents.tasks, seal.compute_seals(contents), strict=True):
        task.seal = fresh
    file.save_pack(contents, PACK)


def test_a_path_in_a_pack_is_imported_only_with_permission(capsys):
    Path("own_nets.py").write_text("from packlight.networks.builtin import convnet as make\n")
    resealed(BackboneSpec("own_nets.make", {"widths": [3, 5]}))
    assert cli("inspect", PACK) == 0
    export = ["export", PACK, "--task", "täsk 0", "--out", "out.safetensors"]
    assert "--allow-import" in refusal(capsys, *export)
    assert "own_nets" not in sys.modules
    assert cli(*export, "--allow-import") == 0
    assert load_file("out.safetensors")["fc.weight"].shape == (2, 5)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (BackboneSpec("resnet18", {"checkpoint_path": "weights.pt"}), "may not load weights"),
        (BackboneSpec("torchvision.models.get_model", {"name": "resnet18"}), "--allow-import"),
        (BackboneSpec("convnet", {"widths": [3, 6]}), "no longer builds"),
    ],
)
def test_a_pack_cannot_make_a_library_load_files_or_build_something_else(spec, cause):
    resealed(spec)
    with pytest.raises(PacklightError, match=cause):
        load_pack(PACK).network("täsk 0")


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name
)
def test_files_of_every_format_still_work(fixture):
    shutil.copytree(fixture, "old")
    for task, expected in results("old", "logits.json").items():
        torch.testing.assert_close(logits("old", task), torch.tensor(expected), atol=1e-5, rtol=1e-4)
    seals, recorded = [task.seal for task in pack_of("old").contents.tasks], results("old")["tasks"]
    later = {
        "model.pack": "old/pack.safetensors",
        "model.backbone_args": ...,
        "model.allow_import": True,
        "data.tasks": [{**TASKS[0], "name": "d"}],
    }
    assert pack_of(fit("added", later)).tasks == [*recorded, "d"]
    assert cli("test", "--ckpt_path", "old/last.ckpt", "--model.allow_import", "true") == 0
    assert results("old", "results-test.json")["tasks"]["b"]["top1"] == recorded["b"]["top1"]
    assert cli("fit", "--ckpt_path", "old/last.ckpt", "--model.allow_import", "true") == 0
    assert results("old")["finished"]
    assert [task.seal for task in pack_of("old").contents.tasks][:-1] == seals


@pytest.mark.parametrize(
    "fixture",
    sorted(file.parent for file in (ROOT / "tests/fixtures").glob("format-*/answers.json")),
    ids=lambda path: path.name,
)
def test_stored_statistics_keep_their_meaning(fixture):
    images = [Image.fromarray((digit * 15).astype("uint8")) for digit in load_digits().images[:6]]
    for task, expected in results(fixture, "answers.json").items():
        for line, before in zip(pack_of(fixture).predictor().predict(images, task), expected, strict=True):
            for key in before.keys() - {"top_k"}:
                is_measured = isinstance(before[key], float | dict)
                assert line[key] == (pytest.approx(before[key], rel=1e-3) if is_measured else before[key])
