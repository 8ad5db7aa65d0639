"""The figures of docs/measurements.md for labels, numbers and good images. Run it again to continue.

Under `--root`, a set with a table has labels.csv (train and test) and spare.csv (the same training rows, and
others as val). One of good images has the folders train, spare and test. All is chosen on the spare images.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fitting import packlight
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, mean_absolute_error, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler
from torchvision.transforms import v2

from packlight import TaskData, load_pack
from packlight.images.decoding import open_image
from packlight.images.listing import images_in
from packlight.inference.amending import batches_of
from packlight.metrics.names import headline

RUNS = Path("runs/targets")
SETS = dict.fromkeys(["posters", "boards"], "labels") | dict.fromkeys(["counts", "damage"], "number")
SETS |= dict.fromkeys(["normal_tiles", "normal_solar"], "normal")


def place(name: str, split: str) -> Path:
    root = OPTIONS.root / name
    return (
        root / split if SETS[name] == "normal" else root / ("spare.csv" if split == "spare" else "labels.csv")
    )


def trained(name: str, method: str, *flags: object) -> tuple[Path, dict[str, Any]]:
    """The pack's file, and its scores on the spare images."""
    folder, path = (
        RUNS / f"{name}-{method}",
        OPTIONS.root / name if SETS[name] == "normal" else place(name, "spare"),
    )
    if not any(folder.rglob("*.safetensors")):
        quiet = "--trainer.limit_val_batches", 0, "--trainer.enable_progress_bar", "false"
        packlight("fit", path, "--target", SETS[name], "--out", folder, *quiet, *flags)
    file = next(folder.rglob("*.safetensors"))
    (recorded,) = load_pack(file).results.values()
    return file, recorded


def scored(name: str, file: Path) -> str:
    own = load_pack(file)
    task, base = own.contents.tasks[0], [*own.contents.weights.values(), *own.contents.shared.values()]
    share = sum(one.nbytes for part in (task.head, *task.parts.values()) for one in part.values())
    found = headline(own.evaluate(place(name, OPTIONS.split)))
    return f"{found}; its own tensors are {share / sum(one.nbytes for one in base):.2%} of the backbone's"


def pack(name: str) -> str:
    return scored(name, trained(name, "pack")[0])


def separate(name: str) -> str:
    """The whole of the same network, for as many steps."""
    runs = {
        rate: trained(name, f"separate-{rate}", "--model", "IndividualNetworks", "--model.lr", rate)
        for rate in OPTIONS.rates
    }
    merits = {rate: own["score"] * (-1 if SETS[name] == "number" else 1) for rate, (_, own) in runs.items()}
    return f"{scored(name, runs[max(merits, key=merits.__getitem__)][0])}; on spare, by rate: {merits}"


def probe(name: str) -> str:
    """On the frozen base's last features, or with those of its stages, whichever is better."""
    own = load_pack(trained(name, "pack")[0])
    predictor, way = own.predictor(), own.contents.tasks[0].preprocess

    @cache
    def described(split: str) -> tuple[np.ndarray, np.ndarray]:
        entry = {"name": name, "root": str(place(name, split)), "target": SETS[name]}
        samples = TaskData([entry]).select()[0].found.splits["val" if split == "spare" else split]
        features = [predictor.unadapted(batch) for batch in batches_of(samples.items.tolist(), way)]
        return torch.cat(features).numpy(), samples.truth

    def merit(width: int | None, penalty: float, split: str) -> float:
        (seen, truth), (unseen, expected) = described("train"), described(split)
        scaler = StandardScaler().fit(seen[:, :width])
        seen, unseen = (scaler.transform(one[:, :width]) for one in (seen, unseen))
        if SETS[name] == "number":
            values = Ridge(penalty).fit(seen, truth).predict(unseen)
            return -mean_absolute_error(expected, values.clip(truth.min(), truth.max()))
        model = OneVsRestClassifier(LogisticRegression(C=1 / penalty, max_iter=300)).fit(seen, truth)
        return average_precision_score(expected, model.decision_function(unseen))

    grid = [(width, penalty) for width in (384, None) for penalty in 10 ** np.arange(0, 4.1, 0.5)]
    width, penalty = max(grid, key=lambda own: merit(*own, "spare"))
    found = abs(merit(width, penalty, OPTIONS.split))
    return f"{found:.4f}, with {width or 'all'} features and the penalty {penalty:.0f}"


def update_distances(coreset: Any, cluster_center: torch.Tensor) -> None:
    """Anomalib's step as one product. Its own copies all features, which takes an hour a set on a CPU."""
    features, centre = coreset.features, coreset.features[cluster_center]
    if coreset.min_distances is None:
        coreset.squares = features.square().sum(1)
        coreset.min_distances = features.new_full((len(features), 1), torch.inf)
    squared = coreset.squares.addmv(features, centre, alpha=-2) + centre.square().sum()
    coreset.min_distances = coreset.min_distances.minimum(squared[:, None])


@torch.no_grad()
def patchcore(name: str) -> str:
    """That of anomalib, with its defaults."""
    from anomalib.models.components.sampling import KCenterGreedy
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    KCenterGreedy.update_distances = update_distances
    torch.manual_seed(0)
    scaling = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    prepared = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Resize((256, 256)), scaling])
    model, files = (
        PatchcoreModel(["layer2", "layer3"], OPTIONS.backbone),
        images_in(place(name, OPTIONS.split)),
    )
    for file in images_in(place(name, "train")):
        model(prepared(open_image(file, 1024))[None])
    model.subsample_embedding(0.1)
    scores = [float(model.eval()(prepared(open_image(file, 1024))[None]).pred_score) for file in files]
    auroc = roc_auc_score([Path(file).parent.name != "good" for file in files], scores)
    return f"AUROC {auroc:.1%}, with a memory of {model.memory_bank.nbytes / 1e6:.0f} MB"


if __name__ == "__main__":
    methods = {method.__name__: method for method in (pack, probe, separate, patchcore)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, required=True)
    parser.add_argument("--methods", nargs="+", choices=methods, default=["pack"])
    parser.add_argument("--split", choices=["spare", "test"], default="test")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.0003], help="of the separate network")
    parser.add_argument("--backbone", default="wide_resnet50_2", help="of PatchCore")
    OPTIONS = parser.parse_args()
    for chosen in OPTIONS.sets:
        for method in OPTIONS.methods:
            print(f"| {chosen} | {method} | {methods[method](chosen)} |", flush=True)
