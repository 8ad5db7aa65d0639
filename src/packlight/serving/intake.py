"""From an HTTP request to a decoded image. A bad one is refused here, before it joins a batch."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from packlight.errors import PacklightError, listing
from packlight.images.decoding import Item, UnreadableImageError, as_item, opened
from packlight.images.pictures import data_uri, picture
from packlight.serving.batching import Job
from packlight.serving.live_pack import LivePack

MAX_BYTES = 20_000_000
MAX_IN_HAND = 128
UPLOAD_SECONDS = 60
# Large uploads and large images take turns, which bounds the memory, and small ones never wait for them.
SMALL_BYTES, MAX_LARGE_UPLOADS = 1_000_000, 16
SMALL_PIXELS = 13_000_000
# These decoders take 12 to 24 bytes a pixel, where PNG's takes 4. At these sizes that is nearly a gigabyte.
MAX_PIXELS_BY_FORMAT = {"AVIF": 70_000_000, "HEIF": 70_000_000, "WEBP": 52_000_000, "JPEG2000": 35_000_000}
MAX_TASKS, _MAX_FILES, _PICTURE_SIDE = 32, 16, 128
_SWITCHES = ("heat_map", "picture")
_USAGE = "Send a multipart form with the file `image`, and optionally the text `task`, which may repeat."
_TOO_LARGE = f"The upload is past the limit of {MAX_BYTES // 10**6} MB."


class Intake:
    """Admits requests, reads their uploads and decodes them. Each step bounds what is in flight."""

    def __init__(self, pack: LivePack) -> None:
        self._pack, self._in_hand = pack, 0
        self._large_uploads = asyncio.Semaphore(MAX_LARGE_UPLOADS)
        self._small_decoders, self._large_decoder = ThreadPoolExecutor(2), ThreadPoolExecutor(1)

    @contextmanager
    def in_hand(self) -> Iterator[None]:
        """Count a request until it is answered, or refuse it if there are too many."""
        if self._in_hand >= MAX_IN_HAND:
            cause = f"The server already has {MAX_IN_HAND} requests in hand. Try again."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self._in_hand += 1
        try:
            yield
        finally:
            self._in_hand -= 1

    async def jobs(self, request: Request) -> list[Job]:
        """One for each task that the request names, or one that finds its task."""
        _check_headers(request)
        run = asyncio.get_running_loop().run_in_executor
        async with AsyncExitStack() as held:
            form = await self._form(request, held)
            held.push_async_callback(form.close)
            fields = _fields(form)
            try:
                small = await run(self._small_decoders, self._decode_if_small, *fields)
                return small or await run(self._large_decoder, self._decode, *fields)
            except PacklightError as error:
                status = 400 if isinstance(error, UnreadableImageError) else 404
                raise HTTPException(status, str(error)) from None

    async def _form(self, request: Request, held: AsyncExitStack) -> FormData:
        """Read the upload. Once it proves large, it waits for a turn, which lasts until `held` closes."""
        now, received = asyncio.get_running_loop().time, 0
        end = now() + UPLOAD_SECONDS

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            before, received = received, received + len(message.get("body", b""))
            if received > MAX_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            if before <= SMALL_BYTES < received:
                seconds_left = end - now()
                timeout.reschedule(None)  # The wait is not the client's fault.
                await held.enter_async_context(self._large_uploads)
                timeout.reschedule(now() + seconds_left)
            return message

        try:
            async with asyncio.timeout_at(end) as timeout:
                limited = Request(request.scope, receive)
                return await limited.form(max_files=_MAX_FILES, max_fields=2 * MAX_TASKS)
        except (TimeoutError, ClientDisconnect):
            cause = f"The upload did not arrive within {UPLOAD_SECONDS} seconds."
            raise HTTPException(408, cause, {"Connection": "close"}) from None

    def _decode_if_small(self, image: UploadFile, tasks: list[str], wanted: set[str]) -> list[Job] | None:
        with opened(_item(image), follow_metadata=False) as (header, _):
            pixels, kind = header.width * header.height, header.format or ""
        if pixels > (most := MAX_PIXELS_BY_FORMAT.get(kind, pixels)):
            raise HTTPException(413, f"The limit for {kind} is {most:,} pixels. Send a JPEG or a PNG.")
        return self._decode(image, tasks, wanted) if pixels <= SMALL_PIXELS else None

    def _decode(self, image: UploadFile, tasks: list[str], wanted: set[str]) -> list[Job]:
        predictor = self._pack.predictor
        if not (tasks or predictor.answerer.finds_tasks):
            raise HTTPException(400, "Name a `task`. This pack lacks the statistics that would find it.")
        named: list[str | None] = [predictor.task(task).name for task in tasks]
        asked = named or [predictor.answerer.settled(None)]
        views, size, shown = predictor.answerer.views(_item(image), *asked), None, None
        if wanted:
            small = picture(_item(image), _PICTURE_SIDE)
            size = small.size if "heat_map" in wanted else None
            shown = data_uri(small) if "picture" in wanted else None
        return [Job(predictor, views, task, size, shown) for task in asked]


def _item(image: UploadFile) -> Item:
    image.file.seek(0)
    return as_item(image.file.read())


def _check_headers(request: Request) -> None:
    if request.query_params:
        raise HTTPException(400, f"The address takes no query. {_USAGE}")
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, _USAGE)
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise HTTPException(413, _TOO_LARGE)


def _fields(form: FormData) -> tuple[UploadFile, list[str], set[str]]:
    """The image, the tasks, and the switches that are on."""
    others = (name for name in form if name != "task")  # That alone may repeat.
    if odd := [name for name in others if name not in ("image", *_SWITCHES) or len(form.getlist(name)) > 1]:
        raise HTTPException(400, f"The form has an unknown or repeated field: {listing(odd)}. {_USAGE}")
    image, tasks = form.get("image"), [one for one in form.getlist("task") if isinstance(one, str)]
    if isinstance(image, str):
        raise HTTPException(400, f"`image` is text, and the server reads no path or URL. {_USAGE}")
    if image is None or len(tasks) < len(form.getlist("task")):
        raise HTTPException(400, _USAGE)
    if len(tasks) > MAX_TASKS:
        raise HTTPException(400, f"A request names at most {MAX_TASKS} tasks.")
    for name in _SWITCHES:
        if form.get(name, "false") not in ("true", "false"):
            raise HTTPException(400, f"`{name}` is true or false.")
    return image, [] if tasks == [""] else tasks, {name for name in _SWITCHES if form.get(name) == "true"}
