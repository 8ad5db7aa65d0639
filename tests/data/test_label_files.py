"""A file that names the images is read, or the task is refused by its name. Harmless ones block nothing."""

import gzip
import hashlib
import io
import json
import os
import pickle
import shutil
import sqlite3
import zipfile
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image
from support import cli

from packlight.data.tasks import TaskSpec, select_tasks
from packlight.errors import PacklightError

PETS = ("cat", "dog")
BY_SITE = [(f"{('north', 'south')[n // 6]}/p{n}.jpg", PETS[n % 2]) for n in range(12)]
BY_CLASS = [(f"{PETS[n // 6]}/p{n}.jpg", PETS[n // 6]) for n in range(12)]


def png(number):
    Image.new("RGB", (4, 4), (number, 0, 0)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def put(name, content):
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if callable(content):
        content(path)
    else:
        content = "\n".join(content) + "\n" if isinstance(content, list) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def lay_out(rows):
    for number, (path, _) in enumerate(rows):
        put(path, png(number))


def found(root="data", **settings):
    return select_tasks([TaskSpec("t", root=root, **settings)], None)[0].found


def labels(split="train", **settings):
    """The class of each image, in the order of the numbers that are their colours."""
    source = found(**settings)
    own = source.splits[split]
    pairs = sorted(zip((Image.open(path).getpixel((0, 0))[0] for path in own.items), own.labels, strict=True))
    return [source.classes[label] for _, label in pairs]


def table(rows, header="path,label"):
    return "\n".join([header, *map(",".join, rows)])


def frame(rows):
    return pd.DataFrame(rows, columns=["Image Name", "True Label"])


def label_studio(rows):
    def annotation(label, **more):
        return {"result": [{"from_name": "pet", "type": "choices", "value": {"choices": [label]}}], **more}

    return json.dumps(
        [
            {
                "data": {"image": f"/data/local-files/?d={quote(path)}"},
                "annotations": [annotation("owl", was_cancelled=True), annotation(label)],
                "predictions": [annotation("owl")],
            }
            for path, label in rows
        ]
    )


def cvat(rows, element="tag"):
    images = (f'<image name="{path}" width="4"><{element} label="{label}"/></image>' for path, label in rows)
    return f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def datumaro(rows):
    items = [
        {"id": path[:-4], "annotations": [{"type": "label", "label_id": PETS.index(label)}]}
        for path, label in rows
    ]
    return json.dumps({"categories": {"label": {"labels": [{"name": one} for one in PETS]}}, "items": items})


def coco(rows, **box):
    document = {
        "images": [{"id": n, "file_name": path} for n, (path, _) in enumerate(rows)],
        "annotations": [
            {"image_id": n, "category_id": 1 + PETS.index(label), **box} for n, (_, label) in enumerate(rows)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(PETS, 1)],
    }
    return json.dumps(document, indent=1)


def grouped(rows):
    return {name: [path for path, label in rows if label == name] for name in PETS}


def zipped(name, text):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, text)
    return content.getvalue()


READ = {
    "labels.csv": lambda rows: table(rows, "Image Name,True Label"),
    "sheet.csv": lambda rows: table(rows, "File Name,Class Name").replace(",", ";"),
    "export.json": label_studio,
    "annotations.xml": cvat,
    "annotations/default.json": datumaro,
    "instances.json": coco,
    "mapping.json": lambda rows: json.dumps(dict(rows), indent=2),
    "book.xlsx": lambda rows: lambda path: frame(rows).to_excel(path, startrow=2),
    "table.parquet": lambda rows: frame(rows).to_parquet,
}
# With other labels than the folders' these are refused, and with the same they are harmless.
COMPARED = {
    "survey.csv": lambda rows: table([(*row, row[0].split("/")[0]) for row in rows], "file,animal,site"),
    "boxes.json": lambda rows: coco(rows, bbox=[0, 0, 2, 2]),
    "boxes.xml": lambda rows: cvat(rows, "box"),
    "nested.json": lambda rows: json.dumps({"data": [{"img": path, "y": label} for path, label in rows]}),
    "own.xml": lambda rows: f"<set>{''.join(f'<i><k>{k}</k><f>{f}</f></i>' for f, k in rows)}</set>",
    "flat.yaml": lambda rows: yaml.safe_dump(dict(rows)),
    "stems.yaml": lambda rows: yaml.safe_dump({Path(path).stem: PETS.index(label) for path, label in rows}),
    "groups.yaml": lambda rows: yaml.safe_dump(grouped(rows)),
    "groups.json": lambda rows: json.dumps(grouped(rows)),
    "wide.csv": lambda rows: table(rows).encode("utf-16"),
    "latin.csv": lambda rows: table(rows, "fichier,espèce").encode("latin-1"),
    "packed.csv.gz": lambda rows: gzip.compress(table(rows).encode()),
    "sheet.ods": lambda rows: zipped("content.xml", "".join(f"<p>{f}</p><p>{k}</p>" for f, k in rows)),
    "export.zip": lambda rows: zipped("annotations.xml", cvat(rows)),
    "notes.md": lambda rows: [f"| {path} | {label} |" for path, label in rows],
    "cut.json": lambda rows: json.dumps(dict(rows))[:-1],
}
REFUSED = {
    "blank.csv": lambda rows: table([(path, "") for path, _ in rows]),
    "columns.json": lambda rows: json.dumps(
        {"x": [path for path, _ in rows], "y": [0, 1] * (len(rows) // 2)}
    ),
    "rows.pkl": pickle.dumps,
    "arrays.npz": lambda rows: (
        lambda path: np.savez_compressed(path, x=[one for one, _ in rows], y=[0, 1] * 6)
    ),
    "store.db": lambda rows: lambda path: frame(rows).to_sql("t", sqlite3.connect(path)),
    "old.xls": lambda rows: b"\xd0\xcf\x11\xe0\1" + b"\3".join(table(rows).encode("utf-16-le").split(b",")),
    "ids.csv": lambda rows: table([(Path(path).stem, label) for path, label in rows]).encode("utf-16"),
}
HARMLESS = {
    "files.xlsx": lambda rows: pd.DataFrame({"file": [path for path, _ in rows]}).to_excel,
    "README.md": lambda rows: [
        "# Pets",
        *(f"{path} is {'very ' * n}nice" for n, (path, _) in enumerate(rows)),
    ],
    "SHA256SUMS": lambda rows: [f"{hashlib.sha256(path.encode()).hexdigest()}  {path}" for path, _ in rows],
    "digests.txt": lambda rows: [f"{path} {hashlib.sha256(path.encode()).hexdigest()}" for path, _ in rows],
    "fetch.log": lambda rows: [f"{('INFO', 'WARN')[n % 2]} {path}" for n, (path, _) in enumerate(rows)],
    "out.txt": lambda rows: [
        f"2024-05-01 10:0{n % 3} saved {p} in {n % 2} ms" for n, (p, _) in enumerate(rows)
    ],
    "files.txt": lambda rows: [f"./{path}" for path, _ in rows],
    "files.json": lambda rows: json.dumps({"files": [path for path, _ in rows]}),
    "sizes.csv": lambda rows: table(
        [(p, str(n % 3), "4") for n, (p, _) in enumerate(rows)], "file,width,height"
    ),
    "sizes.yaml": lambda rows: yaml.safe_dump({p: {"width": n % 3} for n, (p, _) in enumerate(rows)}),
    "notes.txt": lambda rows: f"{rows[0][0]} is blurry, and so is {rows[7][0]}.",
    "classes.json": lambda rows: json.dumps(dict(enumerate(PETS))),
    "copy.zip": lambda rows: lambda path: shutil.move(shutil.make_archive("copy", "zip", "data"), path),
    "copy.tar.gz": lambda rows: lambda path: shutil.move(shutil.make_archive("copy", "gztar", "data"), path),
    "scores.json": lambda rows: json.dumps(
        {"task": "t", "confusion": [], "mistakes": rows[::-1] * 2 + [0] * 30}
    ),
    "weights.bin": lambda rows: np.random.default_rng(0).bytes(300_000),
}


@pytest.mark.parametrize("name", READ)
def test_a_file_of_labels_is_read(name):
    lay_out(BY_SITE)
    put(name, READ[name](BY_SITE))
    assert labels() == labels(root=f"data/{name}") == [label for _, label in BY_SITE]


@pytest.mark.parametrize("name", COMPARED | REFUSED)
def test_a_file_with_other_labels_is_refused_by_its_name(name):
    lay_out(BY_SITE)
    put(name, (COMPARED | REFUSED)[name](BY_SITE))
    with pytest.raises(PacklightError, match=f"(?s){name} in .*layout: classes"):
        found()
    assert found(layout="classes").classes == ["north", "south"]


@pytest.mark.parametrize("name", READ | COMPARED | HARMLESS)
def test_a_file_that_adds_no_labels_blocks_nothing(name):
    lay_out(BY_CLASS)
    put(name, (READ | COMPARED | HARMLESS)[name](BY_CLASS))
    assert labels() == [label for _, label in BY_CLASS]


@pytest.mark.parametrize("stem", ["été ({})", "猫{}", "2024-01-{:02}"])
@pytest.mark.parametrize("name", ["flat.yaml", "stems.yaml", "wide.csv", "old.xls", "files.txt"])
def test_any_name_is_found_in_any_encoding(stem, name):
    rows = [(f"{path[:5]}/{stem.format(n)}.jpg", label) for n, (path, label) in enumerate(BY_SITE)]
    lay_out(rows)
    put(name, (COMPARED | REFUSED | HARMLESS)[name](rows))
    with nullcontext() if name in HARMLESS else pytest.raises(PacklightError, match=name):
        found()


def test_numbered_images_are_named_by_their_ids_and_not_by_epochs():
    lay_out([(f"{PETS[n // 6]}/{n}.jpg", None) for n in range(12)])
    put("metrics.csv", ["epoch,phase_of_task", *(f"{n},{n % 3}" for n in range(12))])
    assert found().classes == list(PETS)
    put("x.yaml", yaml.safe_dump(dict(enumerate(["wild", "tame"] * 6))))
    with pytest.raises(PacklightError, match=r"x\.yaml"):
        found()


def test_a_file_is_named_where_there_are_no_class_folders_either():
    rows = [(Path(path).name, label) for path, label in BY_SITE]
    lay_out(rows)
    put("flat.yaml", yaml.safe_dump(dict(rows)))
    with pytest.raises(PacklightError, match=r"flat\.yaml"):
        found()


def test_a_list_for_each_class_is_refused():
    lay_out(BY_SITE)
    for name, paths in grouped(BY_SITE).items():
        put(f"{name}.txt", paths)
    with pytest.raises(PacklightError, match=r"cat\.txt"):
        found()


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".xml", "<annotation><folder>x</folder><object><name>{c}</name></object></annotation>"),
        (".json", '{{"shapes": [{{"label": "{c}"}}]}}'),
        (".txt", "{k} 0.5 0.5 0.2 0.2\n"),
        (".cls", "{c}"),
        (".yaml", "seen: 2024\nanimal: {c}"),
    ],
)
def test_a_file_for_each_image_is_compared_with_the_folders(suffix, text):
    for rows in (BY_CLASS, BY_SITE):
        shutil.rmtree("data", ignore_errors=True)
        lay_out(rows)
        for path, label in rows:
            put(Path(path).with_suffix(suffix), text.format(c=label, k=PETS.index(label)))
        if rows is BY_CLASS:
            assert found().classes == list(PETS)
    with pytest.raises(PacklightError, match=f"p0{suffix}"):
        found()


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "unlabelled images", "_unsorted", "to-label"])
def test_no_label_is_no_class(name):
    rows = [*BY_CLASS, (f"{name}/x.jpg", name)]
    lay_out(rows)
    put("x.csv", table(rows))
    for source in (found(layout="classes"), found("data/x.csv"), found()):
        assert (source.classes, len(source.left_out)) == (list(PETS), 1)


@pytest.mark.parametrize(
    ("folder", "name", "row"),
    [
        ("val", "val/truth.txt", "v{n}.jpg\t{c}\t3\t7"),
        ("val/images", "val/val_annotations.txt", "v{n}.jpg\t{c}\t{n}\t{k}\t{n}\t{k}"),
        ("val", "answers.csv", "val/v{n}.jpg,{c},site {k}"),
        ("val/batch-{h}", "val.csv", "v{n}.jpg,{c}"),
        ("val/camera {h}", "val.csv", "v{n}.jpg,{c}"),
    ],
)
def test_a_table_for_the_validation_split_alone_is_used(folder, name, row):
    lay_out([(f"train/{path}", label) for path, label in BY_CLASS])
    lay_out([(f"{folder.format(h=n // 2)}/v{n}.jpg", None) for n in range(4)])
    put(name, [row.format(n=n, c=PETS[n % 2], k=n // 2) for n in range(4)])
    assert (labels(), labels("val")) == ([label for _, label in BY_CLASS], [*PETS, *PETS])


@pytest.mark.parametrize(
    "written",
    [
        lambda name: f"/data/local-files/?d={quote(name)}",
        lambda name: quote(name, safe=""),
        lambda name: f"https://bucket.example/{quote(name)}?signature=a/b",
        lambda name: name.replace("&", "&amp;"),
        lambda name: name,
    ],
)
def test_escaped_names_are_found(written):
    names = [f"images/{('été &', 'a%20b', 'plain')[n % 3]}{n}.jpg" for n in range(12)]
    lay_out([(name, None) for name in names])
    put("export.csv", table([(written(name), PETS[n % 2]) for n, name in enumerate(names)], "image,choice"))
    assert labels() == [*PETS] * 6


def test_repeated_rows_are_counted():
    lay_out(BY_SITE)
    put("labels.csv", table(BY_SITE + BY_SITE[:4]))
    assert len(labels()) == 12
    assert "4 row(s) of labels.csv repeat" in " ".join(found().notes)


@pytest.mark.parametrize(
    ("name", "row", "spoil"),
    [
        ("metadata.jsonl", '{{"file_name": "{}", "label": "{}"}}', lambda line: line[:-1] + b",}"),
        ("x.jsonl", '{{"file_name": "{}", "label": "{}"}}', lambda line: b"[" + line + b"]"),
        ("x.csv", "{},{},note", lambda line: line.replace(b"note", b'"note')),
        ("x.csv", "{},{}", lambda line: line + b"\xe9"),
        ("x.csv", "{},{}", lambda line: line + b"x" * 200_000),
        ("x.xml", '<image name="{}"><tag label="{}"/></image>', lambda line: line + b"<"),
    ],
)
def test_a_parse_error_gives_its_line(name, row, spoil):
    lay_out(BY_SITE)
    lines = [row.format(*one).encode() for one in BY_SITE]
    lines[7] = spoil(lines[7])
    put(name, (b"<annotations>" if name == "x.xml" else b"") + b"\n".join(lines))
    with pytest.raises(PacklightError, match=rf"{name}.*line 8\b"):
        found()


def hub_shard(name, numbers, label=lambda n: n % 2):
    features = {"image": {"_type": "Image"}, "label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}
    columns = {
        "image_file_path": [f"/elsewhere/{n}.png" for n in numbers],
        "image": [{"bytes": png(n), "path": "../same.png"} for n in numbers],
        "label": list(map(label, numbers)),
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    put(name, lambda path: pq.write_table(pa.table(columns, metadata=metadata), path))


def test_parquet_shards_hold_images_and_the_names_of_their_classes():
    for shard in range(22):
        hub_shard(f"data/train-{shard:05}-of-00022.parquet", [shard])
    hub_shard("data/validation-00000-of-00001.parquet", [30, 31])
    hub_shard("data/test-00000-of-00001.parquet", [40, 41], lambda _: -1)
    assert (labels(), labels("val")) == (["dog", "cat"] * 11, ["dog", "cat"])
    items = found().splits["train"].items
    assert [Path(one).read_bytes() for one in items] == [png(n) for n in (*range(1, 22, 2), *range(0, 22, 2))]
    assert "test" not in found().splits
    Path(items[0]).unlink()
    assert len(labels()) == 22
    os.truncate("data/data/train-00003-of-00022.parquet", 300)
    with pytest.raises(PacklightError, match=r"train-00003-of-00022\.parquet is damaged"):
        found()


def test_parquet_holds_images_as_plain_bytes_or_as_paths():
    lay_out(BY_SITE)
    for cells in (list(map(png, range(12))), [{"bytes": None, "path": path} for path, _ in BY_SITE]):
        put("x.parquet", pd.DataFrame({"jpg": cells, "label": [*PETS] * 6}).to_parquet)
        assert labels(root="data/x.parquet") == [*PETS] * 6
    assert labels() == [*PETS] * 6


def test_two_data_sets_of_parquet_files_are_not_merged():
    for name in ("small", "large"):
        hub_shard(f"{name}/train-00000-of-00001.parquet", range(4))
    with pytest.raises(PacklightError, match=r"root: .*large"):
        found()


def test_worksheets_are_splits_or_are_refused():
    lay_out(BY_SITE)

    def write(*names):
        with pd.ExcelWriter("data/book.xlsx") as book:
            pd.DataFrame({"About": ["Our pets"]}).to_excel(book, sheet_name="About")
            for name, rows in zip(names, (BY_SITE[:8], BY_SITE[8:]), strict=True):
                frame(rows).to_excel(book, sheet_name=name, index=False)

    write("Train", "Validation")
    assert (labels(), labels("val")) == ([*PETS] * 4, [*PETS] * 2)
    write("May", "June")
    for root in ("data/book.xlsx", "data"):
        with pytest.raises(PacklightError, match=r"book\.xlsx has the worksheets 'May', 'June'"):
            found(root)


@pytest.mark.parametrize("arguments", [["absent", "data"], ["--config", "my.yaml"]])
def test_check_goes_on_past_a_bad_path(arguments, capsys):
    lay_out(BY_CLASS)
    tasks = [{"name": name, "root": name} for name in ("absent", "data")]
    Path("my.yaml").write_text(yaml.safe_dump({"data": {"tasks": tasks}}))
    assert cli("check", *arguments, "--json") == 1
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["tasks"]["data"]["classes"], list(result["errors"])) == (list(PETS), ["absent"])
    assert "no folder or table" in printed.err
