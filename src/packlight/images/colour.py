"""From any 8-bit mode and colour profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_PROFILED_MODES = {"L": "L", "LA": "L", "CMYK": "CMYK", "RGB": "RGB", "RGBA": "RGB", "P": "RGB", "PA": "RGB"}
_PROBE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def as_rgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert an image from its ICC profile, if it has one, and lay any transparency over white."""
    transform = _to_srgb(profile, _PROFILED_MODES.get(image.mode)) if isinstance(profile, bytes) else None
    if not image.has_transparency_data:
        return transform.apply(image.convert(transform.input_mode)) if transform else image.convert("RGB")
    image = image.convert("RGBA")
    if transform:
        image, alpha = transform.apply(image.convert(transform.input_mode)), image.getchannel("A")
        image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@lru_cache(8)
def _to_srgb(profile: bytes, mode: str | None) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB itself. As in a browser, a profile that is damaged or misfits counts as sRGB."""
    if mode is None:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(_PROBE).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > 1 else None
