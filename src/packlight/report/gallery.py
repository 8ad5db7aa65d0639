"""The pictures of a page, by class. It holds only so many, and counts the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from PIL import Image

from packlight.images.decoding import UnreadableImageError
from packlight.images.pictures import data_uri, picture

MOST_PICTURES = 120
_SIDE, _HEAT_SIDE = 384, 96
Heat = Callable[[Any, tuple[int, int]], Image.Image]  # From an entry, and the size to draw its map at.


class Card(NamedTuple):
    """`picture` is None if the file has gone since it was read."""

    entry: Any
    picture: str | None
    heat: str | None = None


class Shelf(NamedTuple):
    """The cards of one class, of `total` entries."""

    cards: list[Card]
    total: int


def card(path: str, entry: Any = None, heat: Heat | None = None) -> Card:
    try:
        image = picture(path, _SIDE)
        small = tuple(max(round(side * _HEAT_SIDE / max(image.size)), 1) for side in image.size)
        return Card(entry, data_uri(image), data_uri(heat(entry, (small[0], small[1]))) if heat else None)
    except UnreadableImageError:
        return Card(entry, None)


def shelves(entries: Sequence[Any], heat: Heat | None = None, together: bool = False) -> dict[Any, Shelf]:
    """By `label`, the class with the most entries first. Classes take turns for the pictures, in order.

    Labels that are numbers go `together`, under None.
    """
    by_class: dict[Any, list[Any]] = {}
    turns = []
    for entry in entries:
        turns.append(len(own := by_class.setdefault(None if together else entry.label, [])))
        own.append(entry)
    shown = {entries[row] for row in sorted(range(len(entries)), key=turns.__getitem__)[:MOST_PICTURES]}
    return {
        label: Shelf([card(one.path, one, heat) for one in own if one in shown], len(own))
        for label, own in sorted(by_class.items(), key=lambda pair: -len(pair[1]))
        if own[0] in shown
    }
