"""A review of a task's labels, as text for a terminal and as a page."""

from packlight.errors import listing
from packlight.inference.reviewing import Review
from packlight.report.evaluation_text import section
from packlight.report.gallery import card, shelves
from packlight.report.page import render_template

_MOST_SUSPECTS, _MOST_SETS, _MOST_COPIES = 20, 20, 6


def review_text(review: Review) -> str:
    copies = [[len(paths), listing(paths, 3)] for paths in review.duplicates]
    parts = [
        f"{len(review.suspects):,} of {review.samples:,} images may be mislabelled, and there are "
        f"{len(copies):,} set(s) of near copies.",
        section(
            "Labels to check, the likeliest mistake first",
            ["path", "label", "suggested", "score"],
            review.suspects,
            _MOST_SUSPECTS,
        ),
        section("Near copies", ["images", "paths"], copies),
    ]
    return "\n\n".join(filter(None, parts))


def review_page(review: Review, source: str) -> str:
    copies = [
        ([card(path, path) for path in own[:_MOST_COPIES]], len(own))
        for own in review.duplicates[:_MOST_SETS]
    ]
    return render_template(
        "review.html", review=review, source=source, shelves=shelves(review.suspects), copies=copies
    )
