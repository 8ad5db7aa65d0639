"""Data as people keep it gives the right task, or a refusal that names the cause."""

import io
import json
import random
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import yaml
from PIL import Image
from support import cli, fit, pack_bytes, refusal

from packlight.data.cache_space import Lease
from packlight.data.tasks import TaskSpec, select_tasks
from packlight.errors import PacklightError

PETS = ("cat", "dog")
IMAGES = [
    (split, name) for split, count in (("train", 4), ("test", 2)) for name in PETS for _ in range(count)
]


def write(path, number):
    """The colour of an image is its number, so a test can tell which one it is wherever it lies."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (number, 0, 0)).save(path, "PNG")


def lay_out(pattern, root="data", **texts):
    """IMAGES at a pattern, or at one for each split. A table is its header and the patterns of its rows."""

    def filled(patterns):
        own = patterns if isinstance(patterns, dict) else dict.fromkeys(("train", "test"), patterns)
        for number, (split, name) in enumerate(IMAGES):
            if split in own:
                k, within = PETS.index(name), IMAGES[:number].count((split, name))
                yield (
                    number,
                    own[split].format(s=split, c=name, k=k, j=1 - k, n=number, i=within, m=number % 8),
                )

    for number, path in filled(pattern):
        write(Path(root, path), number)
    for name, (header, rows) in texts.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(
            "\n".join(filter(None, [header, *(row for _, row in filled(rows))])) + "\n"
        )


def found(root="data", **settings):
    (task,) = select_tasks([TaskSpec("t", root=str(root), **settings)], None)
    return task.found


def reading(root="data", **settings):
    """The split and class of each image, by its number."""
    source = found(root, **settings)
    labelled = [
        (Image.open(path).getpixel((0, 0))[0], (split.replace("val", "test"), source.classes[label]))
        for split, samples in source.splits.items()
        for path, label in zip(samples.items, samples.labels, strict=True)
    ]
    assert len(dict(labelled)) == len(labelled)
    return dict(labelled)


WHOLE = dict(enumerate(IMAGES))
UNSPLIT = {number: ("train", name) for number, (_, name) in WHOLE.items()}
TRAINING = {number: own for number, own in WHOLE.items() if own[0] == "train"}
NUMBERED = {number: (split, str(PETS.index(name))) for number, (split, name) in WHOLE.items()}


def in_splits(train, test, inner="{c}/{n}.png"):
    return {"train": f"{train}/{inner}", "test": f"{test}/{inner}"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *[
            (in_splits(*names.split(",")), WHOLE)
            for names in (
                *("TRAINING,Testing", "train_set,dev set", "TrainData,TestData", "train2017,val2017"),
                *("seg_train/seg_train,seg_test/seg_test", "cars_train,test", "trainset,evaluation"),
                *("a/b/train/images,a/b/valid/images", "train/train,train/val", "1. Train,2. Test"),
            )
        ],
        ("{c}/{s}/{n}.png", WHOLE),
        ("pets/{c}/{c}_{s}/{n}.png", WHOLE),
        ("{c}_{s}/{n}.png", WHOLE),
        ({"train": "train/{c}/{n}.png", "test": "test/{c}_{n}.png"}, WHOLE),
        *[
            ({"train": "train/{c}/{n}.png", "test": f"test/{own}{{n}}.png"}, TRAINING)
            for own in ("", "test/", "unknown/")
        ],
        *[
            (f"{{c}}/{own}/{{n}}.png", UNSPLIT)
            for own in ("{c}", "images", "202{i}", "batch {i}", "{c}-kind{i}")
        ],
        ("pets/all/{c}/{n}.png", UNSPLIT),
    ],
)
def test_folders(pattern, expected):
    lay_out(pattern)
    assert reading() == expected
    assert len(found().left_out) == len(IMAGES) - len(expected)


@pytest.mark.parametrize(
    "classes",
    [
        ("train_station", "test_tube"),
        ("freight train", "bullet train"),
        ("bus", "test", "train"),
        ("raw", "processed"),
        ("test 1", "test 2"),
        ("test", "sample"),
        ("valid", "invalid"),
    ],
)
def test_classes_that_sound_like_something_else(classes):
    for number, name in enumerate(classes * 2):
        write(f"data/{name}/{number}.png", number)
    assert found().classes == sorted(classes)


@pytest.mark.parametrize(
    "folders",
    [
        ("training/2023", "training/2024", "match/2023", "match/2024"),
        ("cat/tabby", "cat/siamese", "dog/pug", "dog/poodle", "unknown"),
    ],
)
def test_classes_keep_their_subfolders(folders):
    for number, name in enumerate(folders * 2):
        write(f"data/{name}/{number}.png", number)
    assert found().classes == sorted({name.partition("/")[0] for name in folders})


def test_labels_of_several_words_are_single_labels():
    cards = [
        "joker",
        *(f"{rank} of {suit}" for rank in "23456789JQKA" for suit in ("hearts", "clubs", "spades")),
    ]
    for labels in (cards, ["tench, Tinca tinca", "goldfish"], ["C", "C++", "A+", "A-"]):
        Path("x.tsv").write_text(
            "path\tlabel\n" + "".join(f"{n}.png\t{one}\n" for n, one in enumerate(labels * 2))
        )
        assert found("x.tsv").classes == sorted(labels)


def test_masks_and_strays_are_left_out_and_named():
    lay_out("{c}/images/{n}.png")
    for stray in ("cat/masks/0.png", "dog/images/4_mask.png", "cover.png"):
        write(f"data/{stray}", 99)
    Path("data/cat/images/scan.dcm").write_bytes(bytes(200))
    assert reading() == UNSPLIT
    assert {Path(path).name for path in found().left_out} == {"0.png", "4_mask.png", "cover.png"}
    assert re.search(r"3 image.*cover.png.*1 file.*scan.dcm", " ".join(found().notes))


def by_split(name, header, row):
    return {name.format(s=split): (header, {split: row}) for split in ("train", "test")}


@pytest.mark.parametrize(
    ("pattern", "tables", "expected"),
    [
        (
            "{s}/{m}.png",
            by_split("{s}/metadata.jsonl", "", '{{"file_name": "{m}.png", "label": ["{c}"]}}'),
            WHOLE,
        ),
        ("{s}/{n}.png", {"metadata.csv": ("file_name,label", "{s}/{n}.png,{c}")}, WHOLE),
        (
            "{s}/{m}.png",
            by_split("{s}/_classes.csv", "filename, Unlabeled, cat, dog", "{m}.png, 0, {j}, {k}"),
            WHOLE,
        ),
        ("{s}_images/{m}.png", by_split("{s}.csv", "id_code,diagnosis", "{m},{k}"), NUMBERED),
        ("my photos/{n}.png", by_split("meta/{s}_list.txt", "", "my photos/{n}.png {k}"), NUMBERED),
        ("images/{c}/{i}{s}.png", by_split("meta/{s}.txt", "", "{c}/{i}{s}"), WHOLE),
        (
            "all/{n}.png",
            {
                "x.csv": (
                    ",fname,labels,is_valid",
                    {"train": "{n},all/{n}.png,{c},False", "test": "{n},all/{n}.png,{c},True"},
                )
            },
            WHOLE,
        ),
        ("all/{n}.png", {"x.tsv": ("photo\tkind\twhere", "{n}.jpg\t{c}\t{s}")}, WHOLE),
        ("part_{i}/p{n}.png", {"x.csv": ("lesion_id;image_id;dx;age", "{i};p{n};{c};{n}")}, UNSPLIT),
        ("all/{n}.png", {"x.csv": ("id,class", "{n}.0,{c}")}, UNSPLIT),
        ("all/00{n}.png", {"x.csv": ("id,class", "{n},{c}")}, UNSPLIT),
        (
            "all/{n}.png",
            {"x.csv": ("annotator,choice,id,image", "1,{c},9{n},/data/upload/1/0a1b2c3d-{n}.png")},
            UNSPLIT,
        ),
        ("{s}/{c}/{i}.png", {"x.csv": ("path,label,split", "C:\\me\\{s}\\{c}\\{i}.png,{c},{s}")}, WHOLE),
        ("box{i}/{n}.png", {"x.csv": ("path,label", "box{i}/{n}.png,{c}")}, UNSPLIT),
        ("{c}/{n}.png", {"x.csv": ("path,label", "{c}/{n}.png,{k}")}, UNSPLIT),
        ("{c}/{n}.png", {"x.csv": ("path,label,set", "{c}/{n}.png,{k},{s}")}, WHOLE),
        ("{c}/{n}.png", {"credits.csv": ("file,author", "{c}/{n}.png,a{i}")}, UNSPLIT),
        ("{c}/{n}.png", {"history.csv": ("epoch,loss,rate", "{n},0.{n},0.1")}, UNSPLIT),
        ("{c}/{n}.png", {"names.csv": ("id,label", "{n},kind {n}")}, UNSPLIT),
        (
            {"train": "train/{c}/{n}.png", "test": "test/{n}.png"},
            {"test.csv": ("file,class", {"test": "{n}.png,{c}"})},
            WHOLE,
        ),
        (
            {"train": "train/{c}/{n}.png", "test": "test/{n}.png"},
            {"test.csv": ("file,class", {"test": "{n}.png,cat"})},
            TRAINING,
        ),
        (
            "{s}/{m}.png",
            {
                "labels.csv": ("id,breed", {"train": "{m},{c}"}),
                "sampleSubmission.csv": ("id,label", {"test": "{m},{c}"}),
            },
            TRAINING,
        ),
        (
            "all/{n}.png",
            {"x.csv": ("path,label", {"train": "all/{n}.png,{c}", "test": "all/{n}.png,NaN"})},
            TRAINING,
        ),
        (
            "all/{n}.png",
            {
                "x.csv": (
                    "path,label,split",
                    {"train": "all/{n}.png,{k},train", "test": "all/{n}.png,{k}.0,val"},
                )
            },
            NUMBERED,
        ),
    ],
)
def test_tables_beside_the_images(pattern, tables, expected):
    lay_out(pattern, **tables)
    assert reading() == expected


@pytest.mark.parametrize(
    ("pattern", "tables", "expected"),
    [
        (in_splits("learn", "check"), {}, UNSPLIT),
        ({"train": "Dataset/{c}/{n}.png", "test": "Examples/{n}.png"}, {}, TRAINING),
        ({"train": "pets/{c}/{n}.png", "test": "figures/{n}.png"}, {}, TRAINING),
        ("{s}/{c}.{n}.png", {}, WHOLE),
        ("{c}/{s}/kind {i}/{n}.png", {}, WHOLE),
        ("all/{n}.png", {"x.csv": ("file,kind,site", "all/{n}.png,{c},s{i}")}, UNSPLIT),
        (
            "all/{n}.png",
            {"a.csv": ("file,label", "{n}.png,{c}"), "b.csv": ("file,label", "{n}.png,s{i}")},
            UNSPLIT,
        ),
        (
            {"train": "a/{m}.png", "test": "b/{m}.png"},
            {"x.csv": ("id,label", {"train": "{m},{c}"})},
            TRAINING,
        ),
        (
            {"train": "{c}/{n}.png", "test": "{c}/{n}.png"},
            {"x.csv": ("file,label", {"test": "{n}.png,s{i}"})},
            UNSPLIT,
        ),
    ],
)
def test_a_refusal_prints_the_setting_for_each_reading(pattern, tables, expected):
    lay_out(pattern, **tables)
    with pytest.raises(PacklightError, match="Choose with one of these settings") as refused:
        found()
    readings = []
    for line in str(refused.value).splitlines()[1:]:
        ((key, value),) = yaml.safe_load(line.strip().partition("    ")[0]).items()
        try:
            readings.append(reading(**{key: str(value)}))
        except (PacklightError, FileNotFoundError):
            continue
    assert expected in readings


def test_images_in_two_formats_may_be_masks():
    lay_out("{c}/{n}.jpg")
    for path in list(Path("data").glob("*/*.jpg")):
        write(path.with_suffix(".png"), 99)
    with pytest.raises(PacklightError, match=r"images: '\*.jpg'"):
        found()
    assert reading(images="*.jpg") == UNSPLIT


@pytest.mark.parametrize(
    ("name", "header", "rows", "cause"),
    [
        ("x.csv", "file,label", "{i}.png,{c}", "target: labels"),
        ("x.csv", "file,cat,dog\n0.png,1,?", "{n}.png,{j},{k}", "line 2: 'dog' is '\\?'"),
        ("x.csv", "file,cell,xmin,ymin", "{n}.png,{c},{i},{i}", "boxes"),
        ("x.csv", "file,label", "/home/else/photos/a{n}.png,{c}", "another computer"),
        ("x.csv", "id,label", "a{n},{c}", "no image is named like"),
        (
            "x.csv",
            "file,label,subset",
            {"train": "{n}.png,{c},train", "test": "{n}.png,{c},x"},
            "split is 'x'",
        ),
        ("sample_submission.csv", "file,label", "{n}.png,{c}", "submission"),
        ("x.xlsx", "file,label", "{n}.png,{c}", "CSV UTF-8"),
    ],
)
def test_a_table_is_refused_for_its_cause(name, header, rows, cause):
    lay_out("{n}.png", **{name: (header, rows)})
    with pytest.raises(PacklightError, match=cause):
        found(f"data/{name}")


def test_a_missing_image_is_never_replaced_by_its_namesake():
    lay_out("{s}/{m}.png", **{"train.csv": ("id,label", {"train": "{m},{c}"})})
    Path("data/train/0.png").unlink()
    assert all(Path(path).parent.name == "train" for path in found().splits["train"].items)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"label_column": "kind"}, "no table"),
        ({"table": "absent.csv"}, "no table"),
        ({"layout": "splits"}, "no folder that is named as a split"),
        ({"layout": "classes", "table": "x.csv"}, "leave out"),
        ({"images": "*.gif"}, "matches no image"),
        ({"layout": "classes", "source": "digits"}, "leave out 'layout'"),
    ],
)
def test_no_setting_is_ignored(settings, cause):
    lay_out("{c}/{n}.png")
    with pytest.raises(PacklightError, match=cause):
        found(**settings)


def random_layout(chance, root):
    """IMAGES in a random combination of the kinds. Returns what to read."""
    pick = chance.choice
    stem = pick(["{}", "{}", "{}_images", "pets-{}", "{} set", "{}1"])
    names = [
        pick([str.lower, str.upper, str.title])(stem.format(pick(own)))
        for own in (["train", "training"], ["test", "val", "valid", "Testing", "eval", "dev"])
    ]
    splits = dict(zip(("train", "test"), names, strict=True))
    file, kind = (
        pick(["{n}", "a{n}", "{m}", "img ({n})"]),
        pick(["folders", "in classes", "table", "tables", "both"]),
    )
    folder = {
        "folders": pick(["S/{c}", "S/S/{c}", "S/images/{c}", "S/{c}/images"]),
        "in classes": "{c}/S",
        "both": "S/{c}",
    }.get(kind, pick(["S", "S/S", "images/S"]))
    paths = {split: f"{folder.replace('S', name)}/{file}.png" for split, name in splits.items()}
    inner, tables = root / pick(["", "pets", "archive/pets v2"]), {}
    if kind in ("table", "tables", "both"):
        form = pick(
            [
                lambda path: path,
                lambda path: path.replace("/", "\\"),
                lambda path: f"D:/mine/{path}",
                lambda path: file,
                lambda path: f"{file}.png",
            ]
        )
        header, label = pick(
            [
                (["image_id", "label"], ["{c}"]),
                (["File name", "Class"], ["{c}"]),
                (["id", "breed"], ["{c}"]),
                (["filename", "cat", "dog"], ["{j}", "{k}"]),
            ]
        )
        join, suffix = pick(",;\t").join, pick([".csv", ".txt"])
        rows = {split: [form(path), *label] for split, path in paths.items()}
        if kind == "tables":
            tables = {
                splits[split] + suffix: (join(header), {split: join(row)}) for split, row in rows.items()
            }
        else:
            own = {split: join([*row, splits[split]]) for split, row in rows.items()}
            tables = {"labels" + suffix: (join([*header, pick(["split", "subset", "Usage"])]), own)}
    if chance.random() < 0.3:
        tables["sample_submission.csv"] = ("id,label", {"test": f"{file},cat"})
    lay_out(paths, inner, **tables)
    for stray in chance.sample(
        ["logo.png", "figures/loss.png", "unlabelled/x.png", "__MACOSX/x/0.png"], pick([0, 0, 1, 2])
    ):
        write(pick([root, inner]) / stray, 99)
    packing = pick([None, None, "zip", "gztar"])
    return shutil.make_archive(str(root), packing, root) if packing else root


def test_any_combination_gives_the_same_task_or_a_refusal(tmp_path):
    read = 0
    for seed in range(400):
        root = random_layout(random.Random(seed), tmp_path / f"case{seed}")
        try:
            assert reading(root) == WHOLE, seed
            read += 1
        except PacklightError:
            continue
    assert read > 320


def test_every_form_trains_the_same_pack_and_evaluates_alike(capsys):
    lay_out("{s}/{c}/{n}.png", "plain")
    lay_out("all/{n}.png", "listed", **{"x.csv": ("nr,kind,site,set", "{n},{c},s{i},{s}")})
    entries = [
        {"root": "plain"},
        {"root": shutil.make_archive("listed", "zip", "listed"), "label_column": "kind"},
    ]
    packs, scores = [], []
    for number, entry in enumerate(entries):
        packs.append(
            pack_bytes(fit(f"run{number}", {"data.tasks": [{"name": "t", **entry}], "model.epochs": 1}))
        )
        assert re.match(r"t: .*\n  2 classes: 'cat', 'dog'\n  images: 8 train, 4 ", capsys.readouterr().out)
        flags = ["--label-column", "kind"] * number
        assert cli("evaluate", "run0/pack.safetensors", entry["root"], "--json", *flags) == 0
        scores.append(json.loads(capsys.readouterr().out)["confusion"])
    assert (packs[0], scores[0]) == (packs[1], scores[1])


def test_check_counts_and_notes(capsys):
    lay_out("{s}/{c}/{n}.png", "pets")
    for number in range(50):
        write(f"pets/train/cat/more{number}.png", 100 + number)
    shutil.copy("pets/train/cat/0.png", "pets/test/cat/leak.png")
    shutil.copy("pets/test/cat/8.png", "pets/test/dog/twice.png")
    Path("pets/test/dog/cut\x1b.png").write_bytes(Path("pets/train/cat/0.png").read_bytes()[:45])
    Path("my.yaml").write_text("data:\n  tasks: [{name: pets, root: pets, per_class: 2}]\n")
    assert cli("check", "pets", "--json") == 0
    printed = capsys.readouterr().out
    task = json.loads(printed)["tasks"]["pets"]
    assert (task["classes"], task["counts"]) == (["cat", "dog"], {"train": 58, "val": 0, "test": 7})
    notes = "\n".join(task["notes"])
    for note in (
        "tiny.*'dog'",
        "lopsided",
        "1 test image.*copies.*not scored",
        "1 identical.*two labels.*twice",
        "cut",
    ):
        assert re.search(note, notes)
    assert cli("check", "--config", "my.yaml", "--data.root", ".", "--json") == 0
    assert capsys.readouterr().out == printed
    assert cli("check", "pets") == 0
    assert r"cut\x1b.png" in capsys.readouterr().out
    assert "give the paths" in refusal(capsys, "check")
    assert not Path("runs").exists()


def write_tar(*members):
    with tarfile.open("data.tar", "w") as archive:
        for name, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE, link) if link else (tarfile.REGTYPE, "")
            archive.addfile(member, io.BytesIO())
    return "data.tar"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../outside.png", "")], "outside its folder"),
        ([("a\\..\\..\\outside.png", "")], "outside its folder"),
        ([("C:/outside.png", "")], "outside its folder"),
        ([("cat/1.png", "../../outside.png")], "cannot unpack"),
        ([("cat/1.png", ""), ("cat/1.png", "")], "cannot unpack"),
    ],
)
def test_an_archive_writes_only_within_its_folder(members, cause, tmp_path):
    with pytest.raises(PacklightError, match=cause):
        found(write_tar(*members))
    assert [path.name for path in tmp_path.rglob("*") if not path.is_dir()] == ["data.tar"]


def test_an_archive_is_unpacked_once_and_within_a_limit():
    lay_out("{c}/{n}.png")
    archive = shutil.make_archive("data", "zip", "data")
    first = found(archive).splits["train"].items[0]
    assert found(archive).splits["train"].items[0] == first
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as larger:
        larger.writestr("zeros", bytes(5000))
    with pytest.raises(PacklightError, match="holds more than"), Lease(5000).active():
        found(archive)
    Path("cut.zip").write_bytes(Path(archive).read_bytes()[:200])
    with pytest.raises(PacklightError, match="cannot unpack"):
        found("cut.zip")
