"""From an HTTP request to a decoded image. A bad one is refused here, before it joins a batch."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from packlight.errors import PacklightError, listing
from packlight.images.decoding import UnreadableImageError, as_item
from packlight.inference.answers import Views
from packlight.inference.predictor import Predictor
from packlight.serving.live_pack import LivePack

MAX_BYTES = 20_000_000
MAX_IN_HAND = 128
UPLOAD_SECONDS = 60
_DECODERS = 2  # Few, because the largest image that is allowed takes a gigabyte to decode.
_USAGE = "Send a multipart form with the file `image`, and optionally the text `task`."


class Job(NamedTuple):
    """An image, as the pack that will answer it takes it."""

    predictor: Predictor
    views: Views
    task: str | None


class Intake:
    def __init__(self, pack: LivePack) -> None:
        self._pack, self._in_hand = pack, 0
        self._decoders = ThreadPoolExecutor(_DECODERS)

    async def __call__(self, request: Request) -> AsyncIterator[Job]:
        """A FastAPI dependency. The request is in hand until it is answered."""
        if self._in_hand >= MAX_IN_HAND:
            cause = f"The server already has {MAX_IN_HAND} requests in hand. Try again."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self._in_hand += 1
        try:
            yield await self._job(request)
        finally:
            self._in_hand -= 1

    async def _job(self, request: Request) -> Job:
        image, task = _fields(await _form(request))
        return await asyncio.get_running_loop().run_in_executor(self._decoders, self._decoded, image, task)

    def _decoded(self, image: UploadFile, task: str | None) -> Job:
        predictor = self._pack.predictor
        if task is None and not predictor.answerer.finds_tasks:
            raise HTTPException(400, "Name a `task`. This pack lacks the statistics that would find it.")
        try:
            task = predictor.answerer.settled(task and predictor.task(task).name)
            with image.file as file:
                return Job(predictor, predictor.answerer.views(as_item(file.read()), task), task)
        except PacklightError as error:
            raise HTTPException(400 if isinstance(error, UnreadableImageError) else 404, str(error)) from None


async def _form(request: Request) -> FormData:
    if request.query_params:
        raise HTTPException(400, f"The address takes no query. {_USAGE}")
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, _USAGE)
    too_large = HTTPException(413, f"The upload is past the limit of {MAX_BYTES // 10**6} MB.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            return await request.form()
    except HTTPException as error:  # LitServe counts the bytes of an upload that does not state its length.
        raise (too_large if error.status_code == 413 else error) from None
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The upload did not arrive within {UPLOAD_SECONDS} seconds.") from None


def _fields(form: FormData) -> tuple[UploadFile, str | None]:
    if odd := [name for name in form if name not in ("image", "task") or len(form.getlist(name)) > 1]:
        raise HTTPException(400, f"The form has an unknown or repeated field: {listing(odd)}. {_USAGE}")
    image, task = form.get("image"), form.get("task", "")
    if isinstance(image, str):
        raise HTTPException(400, f"`image` is text, and the server reads no path or URL. {_USAGE}")
    if image is None or not isinstance(task, str):
        raise HTTPException(400, _USAGE)
    return image, task or None
