"""One HTML page for an evaluation, with thumbnails of the most confident mistakes."""

import base64
import io

import pandas as pd

from packlight.images.decoding import UnreadableImageError, open_image
from packlight.inference.evaluation import Evaluation, Mistake
from packlight.report.cells import any_text
from packlight.report.page import render_template

_MOST_THUMBNAILS, _MOST_LISTED = 60, 2000
_THUMBNAIL_SIDE = 192


@any_text()
def render_evaluation(evaluation: Evaluation, task: str, source: str) -> str:
    """The page for a task's scores on the images that `source` describes."""
    totals = {key: getattr(evaluation, key) for key in ("top1", "top5", "ece", "samples")}
    return render_template(
        "evaluation.html",
        evaluation=evaluation,
        task=task,
        source=source,
        totals=pd.DataFrame([{"task": task, **totals, "wrong": len(evaluation.wrong)}]).set_index("task"),
        pictured=[(mistake, _thumbnail(mistake.path)) for mistake in evaluation.wrong[:_MOST_THUMBNAILS]],
        listed=pd.DataFrame(evaluation.wrong[:_MOST_LISTED], columns=Mistake._fields).set_index("path"),
        unreadable=evaluation.unreadable[:_MOST_LISTED],
    )


def _thumbnail(path: str) -> str | None:
    try:
        image = open_image(path, _THUMBNAIL_SIDE)
    except UnreadableImageError:  # It has gone since it was scored.
        return None
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    # Without the file's own comment, which Pillow would copy into a page that may be passed on.
    image.save(content, "JPEG", quality=90, subsampling=0, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
