"""Tiny data sets in the layouts of the published ones, written from those data sets' own descriptions.

Each image is the colour of its class. Where a set has bounding boxes, it is white outside the box.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

COLOURS = [(200, 0, 0), (0, 0, 200)]
BOX = (16, 32, 48, 48)  # Left, top, right, bottom, counted from 0.
WNIDS = ["n01443537", "n02123045"]  # Rows 1 and 281 of an ImageNet head.


def image(path, label, boxed=False):
    picture = Image.new("RGB", (80, 64), "white" if boxed else COLOURS[label])
    picture.paste(COLOURS[label], BOX)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, "JPEG", quality=95, subsampling=0)


def lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def struct_array(fields, rows):
    return np.array([[tuple(row) for row in rows]], dtype=[(field, object) for field in fields])


def cub(root):
    root, names = Path(root, "CUB_200_2011"), ["001.Black_footed_Albatross", "002.Laysan_Albatross"]
    images = {number + 1: number % 2 for number in range(4)}
    for key, label in images.items():
        image(root / f"images/{names[label]}/{key}.jpg", label, boxed=True)
    lines(root / "classes.txt", enumerate(names, 1))
    lines(root / "images.txt", [(key, f"{names[label]}/{key}.jpg") for key, label in images.items()])
    lines(root / "image_class_labels.txt", [(key, label + 1) for key, label in reversed(images.items())])
    lines(root / "train_test_split.txt", [(key, int(key > 2)) for key in images])
    lines(root / "bounding_boxes.txt", [(key, 16.0, 32.0, 32.0, 16.0) for key in images])


def cars(root):
    root, fields = Path(root, "stanford_cars"), ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname"]
    (root / "devkit").mkdir(parents=True)
    savemat(
        root / "devkit/cars_meta.mat", {"class_names": np.array([["AM General Hummer", "Ram C/V"]], object)}
    )
    for split, file in (("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        rows = [(17, 33, 48, 48, label + 1, f"0000{2 - label}.jpg") for label in (1, 0)]
        savemat(root / file, {"annotations": struct_array(fields, rows)})
        for row in rows:
            image(root / f"cars_{split}" / row[-1], row[4] - 1, boxed=True)


def flowers(root):
    root, labels = Path(root, "flowers-102"), [2, 1, 1, 2, 1]
    for number, label in enumerate(labels, 1):
        image(root / f"jpg/image_{number:05d}.jpg", label - 1)
    savemat(root / "imagelabels.mat", {"labels": np.array([labels], np.uint8)})
    savemat(root / "setid.mat", {"trnid": [[4, 2]], "valid": [[5]], "tstid": [[3, 1]]})


def imagenet(root):
    data = Path(root, "ILSVRC2012_devkit_t12/data")
    lines(data / "ILSVRC2012_validation_ground_truth.txt", [[1], [2]])
    # The devkit's ids are in another order than the WordNet ids, and go on to the classes' ancestors.
    synsets = [
        (1, WNIDS[1], "tabby", "", 0),
        (2, WNIDS[0], "goldfish", "", 0),
        (3, "n00001740", "entity", "", 2),
    ]
    fields = ["ILSVRC2012_ID", "WNID", "words", "gloss", "num_children"]
    savemat(data / "meta.mat", {"synsets": struct_array(fields, synsets).T})
    for label, wnid in enumerate(WNIDS):
        image(Path(root, f"train/{wnid}/{wnid}_7.JPEG"), label)
        image(Path(root, f"val/ILSVRC2012_val_{2 - label:08d}.JPEG"), label)


def places365(root):
    names = ["/a/airfield", "/a/apartment_building/outdoor"]
    lines(Path(root, "categories_places365.txt"), [(name, label) for label, name in enumerate(names)])
    for listed, folder, paths in (
        ("train_standard", "data_256", [f"{name}/00000001.jpg" for name in names]),
        ("val", "val_256", ["Places365_val_00000002.jpg", "Places365_val_00000001.jpg"]),
    ):
        lines(Path(root, f"places365_{listed}.txt"), [(path, label) for label, path in enumerate(paths)])
        for label, path in enumerate(paths):
            image(f"{root}/{folder}/{path}", label)


WRITERS = {
    "imagenet": imagenet,
    "cub200": cub,
    "stanford_cars": cars,
    "flowers102": flowers,
    "places365": places365,
}
