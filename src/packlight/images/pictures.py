"""Images for people to look at."""

import base64
import io

from PIL import Image

from packlight.images.decoding import Item, open_image
from packlight.networks.classifier import Preprocess


def picture(item: Item, side: int, way: Preprocess | None = None) -> Image.Image:
    """The whole image, upright, within a square of this side."""
    image = open_image(item, side, way)
    image.thumbnail((side, side))
    return image


def encoded(image: Image.Image, kind: str) -> bytes:
    """Without the file's own comment, which Pillow would copy into a page that may be passed on."""
    image.save(content := io.BytesIO(), kind, quality=85, subsampling=0, comment=b"")
    return content.getvalue()


def data_uri(image: Image.Image) -> str:
    kind = "png" if image.mode == "RGBA" else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encoded(image, kind)).decode()}"
