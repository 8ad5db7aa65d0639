"""What LitServe runs: one batch of requests, of any tasks."""

import secrets
from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException
from fastapi.responses import JSONResponse, Response
from litserve import LitAPI
from litserve.loops import BatchedLoop

from packlight.serving.intake import Intake, Job
from packlight.serving.live_pack import LivePack

MAX_BATCH = 32


class _RestingLoop(BatchedLoop):
    """Takes all that is waiting as one batch. While nothing is, it sleeps, where LitServe's would spin."""

    def get_batch_requests(self, lit_api: LitAPI, request_queue: Any, transport: Any) -> tuple[list, list]:
        with request_queue.not_empty:
            request_queue.not_empty.wait_for(lambda: request_queue.queue)
        return super().get_batch_requests(lit_api, request_queue, transport)


class PackAPI(LitAPI):
    def __init__(self, pack: LivePack, api_key: str | None, top_k: int, known_rate: float) -> None:
        super().__init__(max_batch_size=MAX_BATCH, loop=_RestingLoop())
        self.pack, self._api_key, self._options = pack, api_key, (top_k, known_rate)
        self.has_key = api_key is not None

        # LitServe hands this annotation to FastAPI. A request that failed in the batch would fail all of it.
        def decode_request(request: Annotated[Job, Depends(Intake(pack))]) -> Job:
            return request

        self.decode_request = decode_request

    async def authorize(self, x_api_key: Annotated[str, Header()] = "") -> None:
        if self._api_key and not secrets.compare_digest(x_api_key.encode(), self._api_key.encode()):
            raise HTTPException(401, "Send the server's API key in the header X-API-Key.")

    def predict(self, x: list[Job], **kwargs: Any) -> list[dict[str, Any]]:
        lines: dict[int, dict[str, Any]] = {}
        for predictor in {job.predictor for job in x}:  # Two, just after the pack was replaced.
            rows = [row for row, job in enumerate(x) if job.predictor is predictor]
            images, tasks = [x[row].views for row in rows], [x[row].task for row in rows]
            lines |= zip(rows, predictor.answerer.answers(images, tasks, *self._options), strict=True)
        return [lines[row] for row in range(len(x))]

    def encode_response(self, output: dict[str, Any], **kwargs: Any) -> Response:
        return JSONResponse(output)
