"""The routes of a pack, and the process that serves them."""

import asyncio
import logging
import signal
import socket
from importlib.resources import files
from threading import Event, Thread

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST

from packlight.errors import PacklightError
from packlight.serving.access import Access
from packlight.serving.batching import Batcher
from packlight.serving.connections import TimedConnection, pausing_timers
from packlight.serving.intake import Intake
from packlight.serving.live_pack import LivePack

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


def build_app(pack: LivePack, access: Access, batcher: Batcher) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(access.check_site)])
    intake, with_key = Intake(pack), [Depends(access.check_key)]

    @app.post("/predict", dependencies=with_key)
    async def predict(request: Request) -> Response:
        with intake.in_hand():
            lines = await asyncio.gather(*map(batcher.answer, await intake.jobs(request)))
            return JSONResponse(lines if len(lines) > 1 else lines[0])

    @app.get("/tasks", dependencies=with_key)
    async def tasks() -> Response:
        return JSONResponse({name: task.classes for name, task in pack.predictor.tasks.items()})

    @app.get("/metrics", dependencies=with_key)
    async def metrics() -> Response:
        return Response(batcher.monitor.text(), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response("ok", media_type="text/plain")

    for route, (name, kind) in _PAGE.items():
        _add_file(app, route, files(__package__).joinpath("page", name).read_bytes(), kind)
    return app


def _add_file(app: FastAPI, route: str, content: bytes, kind: str) -> None:
    @app.get(route)
    async def file() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)


def serve(pack: LivePack, access: Access, batcher: Batcher, port: int) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those in hand."""
    config = uvicorn.Config(
        pausing_timers(batcher.monitor.watching(build_app(pack, access, batcher))),
        http=TimedConnection,
        proxy_headers=False,  # A request must keep the address of its connection, by which that is found.
        ws="none",
        lifespan="off",
        log_level="warning",
    )
    server, stop, host = uvicorn.Server(config), Event(), str(access.address)
    with _listening(host, port) as listener:
        # Having stopped, uvicorn raises the signal again, and that would end the process as a failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        shown, count = f"[{host}]" if ":" in host else host, len(pack.predictor.tasks)
        log.info("Serving %d task(s) at http://%s:%d", count, shown, listener.getsockname()[1])
        try:
            Thread(target=pack.follow, args=(stop,)).start()
            server.run([listener])
        finally:
            stop.set()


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
