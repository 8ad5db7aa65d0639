"""One HTML page for an evaluation, with pictures of the most confident mistakes of each class."""

import pandas as pd
from PIL import Image

from packlight.inference.evaluation import Evaluation, Mistake
from packlight.inference.predictor import Predictor
from packlight.report.cells import any_text
from packlight.report.gallery import shelves
from packlight.report.page import render_template
from packlight.report.tables import main_columns

_MOST_LISTED = 2000


@any_text()
def render_evaluation(evaluation: Evaluation, task: str, source: str, predictor: Predictor) -> str:
    """The page for a task's scores on the images that `source` describes."""

    def heat(mistake: Mistake, size: tuple[int, int]) -> Image.Image:
        return predictor.heat_overlay(mistake.path, mistake.task, mistake.subject, size)

    scores, wrong = evaluation.found.scores, evaluation.wrong
    totals = {**main_columns(scores), "ece": scores.get("ece"), "known": evaluation.known}
    totals |= {"samples": scores["samples"], "wrong": len(wrong)}
    found = pd.DataFrame([*evaluation.tasks.items()], columns=["task", "samples"]).set_index("task")
    return render_template(
        "evaluation.html",
        evaluation=evaluation,
        task=task,
        source=source,
        totals=pd.DataFrame([{"task": task, **totals}]).set_index("task"),
        found=found.assign(share=found["samples"] / scores["samples"]),
        shelves=shelves(wrong, heat, together="points" in scores),
        listed=pd.DataFrame(wrong[:_MOST_LISTED], columns=Mistake._fields)
        .set_index("path")
        .drop(columns=["task", "subject"]),
        unreadable=evaluation.unreadable[:_MOST_LISTED],
    )
