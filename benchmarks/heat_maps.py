"""How often a heat map's peak lies on the defect of a magnetic tile, whose mask the data set has."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import packlight
from packlight.images.decoding import scaled_pixels

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path, help="with the one task")
    parser.add_argument("images", type=Path, help="its test folder")
    parser.add_argument("clone", type=Path)
    options = parser.parse_args()
    pack, hits = packlight.load_pack(options.pack), []
    predictor, (task,) = pack.predictor(), pack.tasks
    for path in sorted(options.images.glob("*/*.jpg")):
        mask = (
            np.asarray(
                Image.open(options.clone / path.parent.name / "Imgs" / f"{path.stem}.png").convert("L")
            )
            > 127
        )
        if mask.any():
            pixels, (line,) = scaled_pixels(str(path), pack.preprocess(task)), predictor.predict([path])
            heat = predictor.heat_map(pixels, task, line["label"], mask.shape[::-1])
            hits.append([mask.flat[heat.argmax()], mask.mean(), mask[len(mask) // 2, mask.shape[1] // 2]])
    peak, chance, centre = np.mean(hits, 0)
    print(
        f"Of {len(hits)} defects: the peak {peak:.1%}, a random point {chance:.1%}, the centre {centre:.1%}"
    )
