"""Each task of a pack as float and as int8 ONNX: size and top-1. The images are those of domains.py."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from tabulate import tabulate

from packlight import load_pack
from packlight.data.labelled import read_splits
from packlight.data.layouts.reading import Choices
from packlight.images.augment import as_batch
from packlight.images.decoding import scaled_pixels
from packlight.images.listing import images_in
from packlight.inference.export import export_int8, export_task
from packlight.inference.pack import Pack


def measure(pack: Pack, task: str, root: Path, scratch: Path) -> list[float]:
    files = [scratch / "float.onnx", scratch / "int8.onnx"]
    export_task(pack, task, files[0])
    small = export_int8(pack, task, files[1], images_in(root / "spare"))
    labels = read_splits(root, pack.classes(task), Choices())[0]["test"]
    way = pack.preprocess(task)
    images = as_batch([scaled_pixels(path, way) for path in labels], way).numpy()
    truth = [pack.classes(task).index(name) for name in labels.values()]
    found = [InferenceSession(file).run(None, {"images": images})[0].argmax(1) for file in files]
    shares = (small.share, small.float_layers / small.layers, small.agreement, np.equal(*found).mean())
    return [100 * share for share in (*shares, *np.equal(found, truth).mean(1))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=load_pack)
    parser.add_argument("--root", type=Path, required=True, help="holds TASK/{spare,test}/CLASS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = {t: measure(options.pack, t, options.root / t, Path(folder)) for t in options.pack.tasks}
    rows["mean"] = list(np.mean(list(rows.values()), axis=0))
    columns = [
        "%",
        "size",
        "float layers",
        "printed agreement",
        "test agreement",
        "float top-1",
        "int8 top-1",
    ]
    print(tabulate([[name, *row] for name, row in rows.items()], columns, "github", floatfmt=".1f"))
