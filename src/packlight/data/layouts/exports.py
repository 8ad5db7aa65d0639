"""The exports of labelling tools, as a record for each image."""

import json
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree.ElementTree import Element

from packlight.data.layouts.names import split_in
from packlight.images.listing import has_image_suffix

Record = dict[str, Any]


def of_json(document: Any) -> list[Record] | None:
    """Read Label Studio, Datumaro, COCO, or a mapping from file to label. Return None for anything else."""
    if isinstance(document, list):
        is_export = document and all(isinstance(one, dict) and _is_task(one) for one in document)
        return _label_studio(document) if is_export else None
    if not isinstance(document, dict):
        return None
    if document.keys() >= {"items", "categories"}:
        return list(_datumaro(document))
    if document.keys() >= {"images", "annotations", "categories"}:
        return list(_coco(document))
    if document and all(has_image_suffix(key) and not isinstance(own, dict) for key, own in document.items()):
        return [{"1": path, "2": label} for path, label in document.items()]  # A table without a header.
    return None


def of_cvat(document: Element) -> list[Record]:
    images = document.findall("image[@name]") if document.tag == "annotations" else []
    has_splits = all(split_in(image.get("subset", "")) for image in images)
    return [
        _record(
            image.get("name"),
            [one.get("label") for one in image.findall("tag")],
            [one.get("label") for one in image.findall("*[@label]") if one.tag != "tag"],
        )
        | ({"split": image.get("subset")} if has_splits else {})
        for image in images
    ]


def _is_task(entry: Record) -> bool:
    return isinstance(entry.get("data"), dict) and ("annotations" in entry or "completions" in entry)


def _label_studio(tasks: list[Record]) -> list[Record]:
    """Each question is a column. Skipped annotations and a model's predictions are left out."""
    records, questions = [], set[str]()
    for task in tasks:
        answers, objects = dict[str, list[str]](), list[str]()
        for annotation in task.get("annotations") or task.get("completions") or []:
            for result in [] if annotation.get("was_cancelled") else annotation["result"]:
                value = result.get("value", {})
                if "choices" in value and value.keys().isdisjoint(("x", "points", "rle")):
                    answers.setdefault(result.get("from_name", "label"), []).extend(value["choices"])
                elif "taxonomy" in value:
                    answers.setdefault(result["from_name"], []).extend(one[-1] for one in value["taxonomy"])
                else:
                    objects += (name for key in value if key.endswith("labels") for name in value[key])
        texts = [one for one in task["data"].values() if isinstance(one, str)]
        path = task["data"].get("image") or next(filter(has_image_suffix, texts), texts[0])
        records.append((_record(path, [], objects), answers))
        questions |= answers.keys()
    return [
        record | {name if len(questions) > 1 else "label": _cell(own) for name, own in answers.items()}
        for record, answers in records
    ]


def _datumaro(document: Record) -> Iterator[Record]:
    names = [label["name"] for label in document["categories"]["label"]["labels"]]
    for item in document["items"]:
        own = [one for one in item.get("annotations", []) if one.get("label_id") is not None]
        yield _record(
            item.get("image", {}).get("path") or item["id"],
            [names[one["label_id"]] for one in own if one["type"] == "label"],
            [names[one["label_id"]] for one in own if one["type"] != "label"],
        )


def _coco(document: Record) -> Iterator[Record]:
    names = {category["id"]: category["name"] for category in document["categories"]}
    found: dict[tuple[Any, bool], list[str]] = {}
    for one in document["annotations"]:
        is_object = bool(one.get("bbox") or one.get("segmentation"))
        found.setdefault((one["image_id"], is_object), []).append(names[one["category_id"]])
    for image in document["images"]:
        yield _record(image["file_name"], *(found.get((image["id"], kind), []) for kind in (False, True)))


def _record(path: Any, labels: list[Any], objects: list[Any]) -> Record:
    """`labels` are of the whole image. `objects` are of its parts, and make it a table of boxes."""
    return (
        {"path": path}
        | ({"label": _cell(labels)} if labels else {})
        | ({"object": _cell(objects), "bbox": "yes"} if objects else {})
    )


def _cell(labels: Iterable[Any]) -> str:
    """Several labels become a list."""
    distinct = sorted(set(map(str, labels)))
    return distinct[0] if len(distinct) == 1 else json.dumps(distinct, ensure_ascii=False)
