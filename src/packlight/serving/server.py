"""LitServe in one process, with the routes of a pack.

`LitServer.run` keeps the model in another process than HTTP, so a request could not be checked against the
pack before it shares a batch. It also takes only three hosts, and has no handler for SIGTERM. So LitServe's
app and its batching loop run here as two threads.
"""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from queue import Queue
from threading import Event, Thread
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.responses import Response
from litserve import LitServer
from litserve.server import response_queue_to_buffer
from litserve.transport.base import MessageTransport

from packlight.errors import PacklightError
from packlight.serving.api import PackAPI
from packlight.serving.intake import MAX_BYTES

log = logging.getLogger(__name__)
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _ThreadTransport(MessageTransport):
    """Carries answers from the batching thread to the event loop."""

    def __init__(self) -> None:
        self._loop, self._answers = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def send(self, item: Any, consumer_id: int) -> None:
        self._loop.call_soon_threadsafe(self._answers.put_nowait, item)

    async def areceive(self, timeout: int | None = None, consumer_id: int | None = None) -> Any:
        return await self._answers.get()


class PackServer(LitServer):
    def __init__(self, api: PackAPI) -> None:
        self._api = api
        # The queue is bounded, so no request needs a timeout. The pack has chosen its device already.
        super().__init__(api, "cpu", timeout=False, max_payload_size=MAX_BYTES, disable_openapi_url=True)

    def _register_internal_endpoints(self) -> None:
        for route, (name, kind) in _PAGE.items():
            self._add_file(route, files(__package__).joinpath("page", name).read_bytes(), kind)

        @self.app.api_route("/health", methods=["GET", "HEAD"])
        async def health() -> Response:
            return Response("ok", media_type="text/plain")

        @self.app.get("/tasks", dependencies=[Depends(self._api.authorize)])
        async def tasks() -> dict[str, list[str]]:
            return {name: task.classes for name, task in self._api.pack.predictor.tasks.items()}

    def _add_file(self, route: str, content: bytes, kind: str) -> None:
        @self.app.get(route)
        async def file() -> Response:
            return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        api, transport, stop = self._api, _ThreadTransport(), Event()
        requests = self.litapi_request_queues[api.api_path] = Queue[Any]()
        batching = (api, requests, transport, self._callback_runner)
        Thread(target=api.loop.run_batched_loop, args=batching, daemon=True).start()
        following = Thread(target=api.pack.follow, args=(stop,))
        following.start()
        answering = asyncio.create_task(
            response_queue_to_buffer(transport, self.response_buffer, 0, self.litapi_connector)
        )
        try:
            yield
        finally:
            stop.set()
            answering.cancel()
            following.join()


def serve(api: PackAPI, host: str, port: int) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those in hand."""
    config = uvicorn.Config(PackServer(api).app, log_level="warning", lifespan="on", ws="none")
    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if is_open_to_others(address) and not api.has_key:
            log.warning("Warning: whoever can reach %s may use this pack. Set --api-key.", address)
        server = uvicorn.Server(config)
        # Having stopped, uvicorn raises the signal again, and that would end the process as a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        shown, count = f"[{address}]" if ":" in address else address, len(api.pack.predictor.tasks)
        log.info("Serving %d task(s) at http://%s:%d", count, shown, port)
        server.run([listener])


def is_open_to_others(address: str) -> bool:
    return not ipaddress.ip_address(address).is_loopback


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise PacklightError(f"cannot listen on {host!r}, port {port}: {cause.partition(' (')[0]}") from None
    # Or an answer's body would wait until its headers are acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
