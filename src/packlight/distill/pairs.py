"""Which layers of a teacher and a student are paired, if the config names none."""

from collections import defaultdict

from packlight.networks.taps import Survey

_BLOCKS = 4


def find_pairs(teacher: Survey, student: Survey, count: int) -> list[tuple[str, str]]:
    """(teacher, student) pairs of the last stage ends, matched from the deepest backwards."""
    pairs = zip(reversed(stage_ends(teacher)), reversed(stage_ends(student)), strict=False)
    return list(pairs)[:count][::-1]


def stage_ends(survey: Survey) -> list[str]:
    """The outermost, last layer at each resolution. With just one, as in a ViT, evenly spaced blocks."""
    by_size = defaultdict(list)
    for name, shape in survey.shapes.items():
        if shape[1:].numel() > 1 and "Pool" not in type(survey.layers[name]).__name__:
            by_size[shape[1:]].append(name)
    ends = [min(reversed(names), key=lambda name: name.count(".")) for names in by_size.values()]
    # Inside attention there are tensors of other sizes, but they lie within a block of the main size.
    ends = [name for name in ends if not _within_equal_sized_block(survey, name)]
    if len(ends) > 1:
        return [name for name in survey.shapes if name in ends]
    blocks = _repeated_blocks(survey)
    count = min(_BLOCKS, len(blocks))
    return [blocks[len(blocks) * step // count - 1] for step in range(1, count + 1)]


def _within_equal_sized_block(survey: Survey, name: str) -> bool:
    """Whether a layer lies inside a block that hands on the very shape that the block before it gave."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if parts[depth - 1].isdecimal():
            block = ".".join(parts[:depth])
            before = ".".join([*parts[: depth - 1], str(int(parts[depth - 1]) - 1)])
            if block in survey.shapes and survey.shapes[block] == survey.shapes.get(before):
                return True
    return False


def _repeated_blocks(survey: Survey) -> list[str]:
    """The largest set of sibling layers that have parameters and one output shape, outermost first."""
    siblings = defaultdict(list)
    for name, shape in survey.shapes.items():
        layer = survey.layers[name]
        if next(layer.parameters(), None) is not None:
            siblings[name.rpartition(".")[0], type(layer), shape].append(name)
    return max(siblings.values(), key=lambda names: (len(names), -names[0].count(".")), default=[])
