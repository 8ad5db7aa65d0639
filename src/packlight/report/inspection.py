"""What a pack holds, as data and as text. No network is built, so nothing is imported."""

from typing import Any

from packlight.errors import listing
from packlight.inference.pack import Pack
from packlight.metrics.names import TOP1, headline, main_metric
from packlight.networks.state import State
from packlight.packnet.ownership import count_by_owner
from packlight.report.text import printable, table
from packlight.results.record import weight_totals

_MOST_COLUMNS = 32  # For more tasks, only --json lists them by layer.


def describe(pack: Pack, stored_bytes: int) -> dict[str, Any]:
    """Tasks, ownership and sizes. Every task is read, so every seal is checked."""
    contents = pack.contents
    layers = {key: count_by_owner(owners, len(pack.tasks)) for key, owners in contents.owners.items()}
    masked = [task.masked_weights() for task in contents.tasks]
    tasks = {
        task.name: {
            **({"adapter": task.adapter} if contents.base else {}),
            **task.results,
            "target": task.target,
            "classes": task.classes,
            "preprocess": task.preprocess.to_dict(),
            "weights_owned": sum(counts[number] for counts in layers.values()),
            "weights_masked": sum(masked[number - 1].values()),
            "own_bytes": sum(map(_bytes, (task.head, *task.parts.values()))),
            "seal": task.seal,
        }
        for number, task in enumerate(contents.tasks, start=1)
    }
    total = sum(map(sum, layers.values()))
    backbone_bytes = _bytes(contents.weights) + _bytes(contents.shared)
    return {
        "backbone": contents.spec.to_dict(),
        **({"base_seal": contents.base_seal, "lacks_base": contents.lacks_base} if contents.base else {}),
        "tasks": tasks,
        "weights": weight_totals(total, sum(task["weights_owned"] for task in tasks.values()), contents.base),
        "layers": {
            key: {
                **weight_totals(sum(counts), sum(counts[1:]), contents.base),
                "owned": counts[1:],
                **({"masked": [m.get(key, 0) for m in masked]} if contents.base or any(masked) else {}),
            }
            for key, counts in layers.items()
        },
        "stored_bytes": stored_bytes,
        "separate_networks_bytes": sum(backbone_bytes + _bytes(task.head) for task in contents.tasks),
    }


def as_text(found: dict[str, Any]) -> str:
    """The result of `describe` as two tables between a few lines."""
    tasks, weights = found["tasks"], found["weights"]
    on_base, masks = "base" in weights, any(task["weights_masked"] for task in tasks.values())
    rest, said, counted = ("base", "a shared base", "masked") if on_base else ("free", "free", "owned")
    columns = {"top1": "top-1", "interval": "95% interval", "top5": "top-5"}
    if others := {name: task for name, task in tasks.items() if main_metric(task) != TOP1}:
        tasks = tasks | {name: task | {"interval": None} for name, task in others.items()}
        columns = {"target": "target"} | (columns if len(others) < len(tasks) else {})
    columns |= {"adapter": "adapter", "own_bytes": "bytes"} if on_base else {"weights_owned": "weights owned"}
    columns |= {"weights_masked": "weights masked"} if masks else {}
    by_task = table(
        ["task", *columns.values(), "input", "seal", "classes"],
        [
            [
                name,
                *map(task.get, columns),
                task["preprocess"]["size"],
                task["seal"][:12],
                f"{len(task['classes'])}: {listing(task['classes'], 4)}",
            ]
            for name, task in tasks.items()
        ],
    )
    by_layer = table(
        ["layer", "weights", rest, *tasks],
        [[key, layer["total"], layer[rest], *layer[counted]] for key, layer in found["layers"].items()],
    )
    name = printable(found["backbone"]["name"])
    opening = f"{name} with {len(tasks)} task(s). Every seal holds.\n\n{by_task}\n\n"
    opening += "".join(
        f"{printable(name)}: {headline(task)}\n" for name, task in others.items()
    ) + "\n" * bool(others)
    if found.get("lacks_base"):
        return f"{opening}The base is left out. Merge this file with a pack on {found['base_seal'][:12]}."
    telling = (masks or not on_base) and len(tasks) <= _MOST_COLUMNS
    layers = f"Weights {counted}, by layer:\n{by_layer}\n\n" if telling else ""
    return (
        f"{opening}{layers}"
        f"{weights[rest]:,} of {weights['total']:,} weights are {said}. The pack takes "
        f"{found['stored_bytes'] / 1e6:,.2f} MB, and separate networks "
        f"{found['separate_networks_bytes'] / 1e6:,.2f} MB."
    )


def _bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())
