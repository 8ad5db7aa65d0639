"""Which images show the very same picture: saved again, scaled, or the next frame of a video."""

from contextlib import suppress

import numpy as np
from PIL import Image

from packlight.images.decoding import Item, UnreadableImageError, open_image

_SIDE = 24
_PIXELS = 3 * _SIDE**2
THUMBNAIL_BYTES = _PIXELS + 2  # The last two are the width and height of the image, up to 255.
# Thumbnails are copies if they differ by less than a shift of this many pixels would make them.
_SHIFT = 0.12
# Saving and scaling change a small image more, so these shifts of its own pixels are allowed too.
_SAVED, _SCALED = 0.25, 0.7
_ROUNDING = 0.5 * _PIXELS**0.5  # Half a level in each value, which counts in a smooth image.
_SLACK, _PROJECTED = 1.6, 64  # So many random directions give a distance to well within that factor.
_TREES, _LEAF, _CHUNK = 10, 256, 4096


def thumbnail(item: Item) -> bytes:
    """It is black for an unreadable image. One of a single colour is a copy of none."""
    with suppress(UnreadableImageError):
        image = open_image(item, _SIDE)
        size = bytes(min(side, 255) for side in image.size)
        return image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes() + size
    return bytes(THUMBNAIL_BYTES)


def near_copies(thumbnails: np.ndarray) -> np.ndarray:
    """For each of N x `THUMBNAIL_BYTES` values, a number that it shares with its copies, and theirs.

    Images are compared only within the leaves of a few random trees, so the cost is close to linear.
    """
    chance, sets = np.random.default_rng(0), np.arange(len(thumbnails))
    if len(sets) < 2:
        return sets
    thumbnails, sizes = thumbnails[:, :_PIXELS], thumbnails[:, _PIXELS:]
    coarseness = _SIDE / sizes.min(1).clip(min=_SIDE)
    directions = chance.standard_normal((_PIXELS, _PROJECTED), np.float32) / _PROJECTED**0.5
    chunks = np.array_split(thumbnails, len(thumbnails) // _CHUNK + 1)
    points = np.concatenate([chunk.astype(np.float32) @ directions for chunk in chunks])
    detail = np.concatenate([_detail(chunk) for chunk in chunks])
    for _ in range(_TREES):
        pairs = []
        for leaf in _leaves(points @ chance.standard_normal((_PROJECTED, 32), np.float32)):
            centred = points[leaf] - points[leaf].mean(0)
            lengths = np.square(centred).sum(1)
            squares = lengths[:, None] + lengths - 2 * centred @ centred.T
            squares[sets[leaf][:, None] == sets[leaf]] = np.inf
            one, other = leaf, leaf[squares.argmin(1)]
            is_scaled = (sizes[one] != sizes[other]).any(1)
            shift = _SHIFT + np.where(is_scaled, _SCALED, _SAVED) * coarseness[[one, other]].max(0)
            reach = shift * detail[[one, other]].min(0) + _ROUNDING * (detail[one] > 0)
            one, other, reach = (
                own[squares.min(1) < np.square(_SLACK * reach)] for own in (one, other, reach)
            )
            apart = np.linalg.norm(thumbnails[one].astype(np.float32) - thumbnails[other], axis=1)
            pairs.append(np.stack([one, other])[:, apart < reach])
        sets = joined(sets, *sets[np.concatenate(pairs, 1)])
    return sets


def joined(sets: np.ndarray, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The numbers of the sets, which are below their count, once each of `ones` is joined to its other."""
    if (ones == others).all():
        return sets
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(ones)), (ones, others)), (len(sets), len(sets)))
    return csgraph.connected_components(links, directed=False)[1][sets]


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    """How far each is from itself, shifted by a pixel."""
    images = thumbnails.reshape(-1, _SIDE, _SIDE, 3).astype(np.float32)
    return np.sqrt(sum(np.square(np.diff(images, axis=axis)).sum((1, 2, 3)) for axis in (1, 2)) / 2)


def _leaves(places: np.ndarray) -> list[np.ndarray]:
    """Halve the rows by each column in turn, until few enough are left together."""
    leaves = [np.arange(len(places))]
    for column in places.T:
        if max(map(len, leaves)) <= _LEAF:
            break
        leaves = [half for leaf in leaves for half in np.array_split(leaf[column[leaf].argsort()], 2)]
    return leaves
