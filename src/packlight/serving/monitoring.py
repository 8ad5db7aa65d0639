"""What an operator sees of a server: a line for each request, and Prometheus metrics."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from packlight.targets import Target

log = logging.getLogger(__name__)
RECENT = 200  # Means are of a task's latest answers, because one since the start would hide a drift.


class Monitor:
    """Counts the requests and the answers of one server."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "packlight", "registry": self._registry}
        self._requests = Counter("requests", "Requests.", ["route", "status"], **own)
        self._seconds = Histogram("request_seconds", "The time to answer a request.", ["route"], **own)
        self._batches = Histogram("batch_size", "Images in a batch.", buckets=[1, 2, 4, 8, 16, 32], **own)
        self._answers = Counter("answers", "Answers.", ["task"], **own)
        self._unknown = Gauge("unknown_share", f"Of the last {RECENT} answers.", ["task"], **own)
        self._score = Gauge("mean_score", f"Of the last {RECENT} answers.", ["task"], **own)
        self._recent = defaultdict[tuple[Gauge, str], deque[float]](lambda: deque(maxlen=RECENT))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_batch(self, lines: Sequence[dict[str, Any]], targets: Mapping[str, Target]) -> None:
        self._batches.observe(len(lines))
        for line in lines:
            self._answers.labels(line["task"]).inc()
            self._average(self._score, line["task"], targets[line["task"]].level(line))
            if line["known"] is not None:
                self._average(self._unknown, line["task"], not line["known"])

    def _average(self, gauge: Gauge, task: str, value: float) -> None:
        self._recent[gauge, task].append(value)
        gauge.labels(task).set(fmean(self._recent[gauge, task]))

    def watching(self, app: ASGIApp) -> ASGIApp:
        """Wrap an app, so that each request is counted and logged."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            start = time.perf_counter()

            async def send_counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._count_request(scope, message["status"], time.perf_counter() - start)
                await send(message)

            await app(scope, receive, send_counted)

        return watched

    def _count_request(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")  # Clients must not be able to add series.
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        now, client = datetime.now(UTC).isoformat(timespec="seconds"), scope["client"][0]
        log.info(
            "%s %s %.10s %.100a %d %.0f ms",
            now,
            client,
            scope["method"],
            scope["path"],
            status,
            1e3 * seconds,
        )
