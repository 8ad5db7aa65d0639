"""The queue in which decoded images wait, and the thread that answers them in batches."""

import asyncio
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from packlight.images.pictures import data_uri
from packlight.inference.answers import Asking, Views
from packlight.inference.heat_maps import overlay
from packlight.inference.predictor import Predictor
from packlight.serving.monitoring import Monitor

MAX_BATCH = 32


class Job(NamedTuple):
    """An image, as the pack that will answer it takes it."""

    predictor: Predictor
    views: Views
    task: str | None
    heat_size: tuple[int, int] | None = None  # The width and height of the heat map, if one is wanted.
    picture: str | None = None  # The image itself, for a browser that cannot show its format.

    def completed(self, line: dict[str, Any]) -> dict[str, Any]:
        if self.picture:
            line = {**line, "picture": self.picture}
        if self.heat_size is None:
            return line
        pixels = self.views[self.predictor.task(line["task"]).preprocess]
        subject = self.predictor.answerer.targets[line["task"]].subject(line)
        heat = self.predictor.heat_map(pixels, line["task"], subject, self.heat_size)
        return {**line, "heat_map": data_uri(overlay(heat))}


class Batcher:
    """Jobs that arrive while a batch runs form the next one, whatever their tasks."""

    def __init__(self, asking: Asking) -> None:
        self._asking, self._thread = asking, ThreadPoolExecutor(1)
        self._waiting, self.monitor = deque[tuple[Job, Future]](), Monitor()

    async def answer(self, job: Job) -> dict[str, Any]:
        line = Future[dict[str, Any]]()
        self._waiting.append((job, line))
        self._thread.submit(self._run_batch)
        return await asyncio.wrap_future(line)

    def _run_batch(self) -> None:
        """It is called once for each job, and finds nothing to do if an earlier batch took that job."""
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), MAX_BATCH))]
        for predictor in {job.predictor for job, _ in batch}:  # Two, just after the pack was replaced.
            own = {line: job for job, line in batch if job.predictor is predictor}
            images, tasks = [job.views for job in own.values()], [job.task for job in own.values()]
            try:
                answers = predictor.answerer.answers(images, tasks, self._asking)
                answers = list(map(Job.completed, own.values(), answers))
                self.monitor.count_batch(answers, predictor.answerer.targets)
            except Exception as error:  # These requests get status 500, and the server goes on.
                for line in own:
                    line.set_exception(error)
            else:
                for line, answer in zip(own, answers, strict=True):
                    line.set_result(answer)
