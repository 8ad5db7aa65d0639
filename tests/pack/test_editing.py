import json
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import PACK_KINDS, ROOT, cli, edit_and_die, fork, probe, random_pack, refusal

import packlight
from packlight import PacklightError, load_pack
from packlight.networks.backbones import BackboneSpec
from packlight.pack.seal import raw_bytes


def logits_of(path):
    pack = load_pack(path, allow_import=True)
    with torch.no_grad():
        return {task: pack.network(task)(probe()) for task in pack.tasks}


def assert_holds(path, expected):
    found = logits_of(path)
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def each(flag, names):
    return [part for name in names for part in (flag, name)]


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_on_a_base_change_no_other_task(seed):
    chance = random.Random(seed)
    held = random_pack("pack", seed, tasks=6, kind=["base", "gains"][seed % 2])
    seals = {id(held[task.name]): task.seal for task in load_pack("pack").contents.tasks}
    aside = {}
    for step in range(14):
        edit = chance.choice(["remove", "extract", "rename", "set aside", "merge", "merge"])
        some = chance.sample(list(held), chance.randint(1, max(1, len(held) - 1)))
        if edit == "remove" and len(some) < len(held):
            assert cli("remove", "pack", *each("--task", some), "--out", "pack") == 0
            held = {name: held[name] for name in held if name not in some}
        elif edit == "extract":
            assert cli("extract", "pack", *each("--task", some), "--out", "pack") == 0
            held = {name: held[name] for name in held if name in some}
        elif edit == "rename":
            assert cli("rename", "pack", "--task", some[0], "--to", f"🐦 {step}", "--out", "pack") == 0
            held = {f"🐦 {step}" if name == some[0] else name: own for name, own in held.items()}
        elif edit == "merge" and aside:
            path = chance.choice(list(aside))
            order = chance.sample([("pack", held), (path, aside[path])], 2)
            assert cli("merge", order[0][0], order[1][0], "--replace", "--out", "pack") == 0
            held = order[0][1] | order[1][1]
        else:
            flags = ["--without-base"] * chance.randint(0, 1)
            assert cli("extract", "pack", *each("--task", some), *flags, "--out", f"aside{step}") == 0
            aside[f"aside{step}"] = {name: held[name] for name in held if name in some}
        assert_holds("pack", held)
        assert [task.seal for task in load_pack("pack").contents.tasks] == [
            seals[id(own)] for own in held.values()
        ]


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_of_a_shared_out_pack_are_exact_or_refused(seed):
    chance, held = random.Random(seed), random_pack("pack", seed, tasks=6, kind=PACK_KINDS[seed % 2])
    for step in range(10):
        names, before = list(held), Path("pack").read_bytes()
        name = chance.choice([*names, names[-1]])
        if chance.random() < 0.4:
            assert cli("rename", "pack", "--task", name, "--to", step, "--out", "pack") == 0
            held = {str(step) if old == name else old: own for old, own in held.items()}
        elif cli("remove", "pack", "--task", name, "--out", "pack") == 0:
            del held[name]
        else:
            assert name != names[-1] or len(names) == 1
            assert Path("pack").read_bytes() == before
        assert_holds("pack", held)


@pytest.mark.parametrize("kind", PACK_KINDS)
def test_a_removed_task_leaves_nothing_of_its_own(kind):
    random_pack("pack", kind=kind)
    pack = load_pack("pack")
    gone = pack.task("täsk 2").loaded()
    pack.without("täsk 2").save("rest")
    before, after = Path("pack").read_bytes(), Path("rest").read_bytes()
    own = [json.dumps(json.dumps(gone.name))[3:-3].encode(), b"class 3", gone.seal.encode()]
    own += [raw_bytes(t).tobytes() for part in (gone.head, gone.parts["state"]) for t in part.values()]
    assert [trace in before for trace in own] == [True] * len(own)
    assert [trace in after for trace in own] == [False] * len(own)
    for key, owners in pack.contents.owners.items():
        assert not load_pack("rest").contents.weights[key][owners == 3].any()


def test_a_task_without_its_base_is_small_and_says_what_it_needs(capsys):
    random_pack("pack", kind="gains", spec=BackboneSpec("convnet"))
    assert cli("extract", "pack", "--task", "täsk 1", "--without-base", "--out", "one") == 0
    task = load_pack("pack").task("täsk 1")
    assert Path("one").stat().st_size < 3000 + sum(
        t.nbytes for t in (*task.head.values(), *task.parts["state"].values())
    )
    assert cli("inspect", "one") == 0
    assert "The base is left out" in capsys.readouterr().out
    assert "packlight merge" in refusal(capsys, "export", "one", "--out", "x.safetensors")
    assert "packlight merge" in refusal(capsys, "fit", "--model.pack", "one")


def test_refusals_name_their_cause_and_write_nothing(capsys):
    for name, seed, kind in (
        ("a", 0, "base"),
        ("b", 1, "base"),
        ("owned", 0, "owned"),
        ("other", 1, "owned"),
    ):
        random_pack(name, seed, kind=kind)
    Path("notes.txt").write_text("mine")
    for args, cause in {
        ("merge", "a", "b"): "b is on another base than a",
        ("merge", "a", "a"): "both a and a have a task 'täsk 0'",
        ("merge", "a", "owned"): "owned has no base",
        ("merge", "owned", "other"): "own different weights",
        ("remove", "a", "--task", "z"): "no task 'z'",
        ("remove", "a", *each("--task", load_pack("a").tasks)): "without any task",
        ("remove", "owned", "--task", "täsk 1"): "'täsk 2' run on the weights that it owns",
        ("extract", "owned", "--task", "täsk 2"): "Only the last tasks can go",
        ("extract", "owned", "--task", "täsk 0", "--without-base"): "no base to leave out",
        ("rename", "a", "--task", "täsk 0", "--to", "täsk 1"): "already has a task 'täsk 1'",
        ("rename", "a", "--task", "täsk 0", "--to", " "): "name is empty",
    }.items():
        assert cause in refusal(capsys, *args, "--out", "new")
    assert not Path("new").exists()
    assert "is not a pack" in refusal(capsys, "remove", "a", "--task", "täsk 0", "--out", "notes.txt")
    with pytest.raises(PacklightError, match="at least one pack"):
        packlight.merge([])


@pytest.mark.parametrize("version", [1, 2])
def test_old_formats_can_be_edited(version):
    old = ROOT / f"tests/fixtures/format-{version}/pack.safetensors"
    pack, expected = load_pack(old), logits_of(old)
    pack.renamed("a", "z").without(pack.tasks[-1]).save("new")
    assert_holds("new", {"z" if name == "a" else name: expected[name] for name in pack.tasks[:-1]})
    assert b'format_version\\": 3' in Path("new").read_bytes()
    if pack.contents.base:
        packlight.merge([pack.only("b").without_base(), load_pack("new").only("z")]).save("merged")
        assert_holds("merged", {"b": expected["b"], "z": expected["a"]})
        assert load_pack("merged").task("b").seal == pack.task("b").seal


@pytest.mark.parametrize(
    "args",
    [
        ["remove", "pack", "--task", "täsk 1"],
        ["extract", "pack", "--task", "täsk 1"],
        ["rename", "pack", "--task", "täsk 1", "--to", "z"],
        ["merge", "pack", "one", "--replace"],
    ],
    ids=lambda args: args[0],
)
def test_a_kill_at_any_moment_of_an_edit_leaves_the_old_file(args):
    random_pack("pack", tasks=2, kind="gains")
    load_pack("pack").only("täsk 0").save("one")
    shutil.copy("pack", "before")
    for moment in range(100):
        process = fork(edit_and_die, [*args, "--out", "pack"], moment)
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        assert Path("pack").read_bytes() == Path("before").read_bytes()
    assert 5 < moment < 99
    load_pack("pack").verify()
