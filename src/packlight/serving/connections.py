"""Closes connections that stall between requests. uvicorn has no deadline for a request's headers."""

import asyncio
from typing import Any, ClassVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10


class TimedConnection(H11Protocol):
    """uvicorn's HTTP protocol with a deadline. The h11 one also bounds the size of the headers."""

    by_ends: ClassVar[dict[tuple[Any, ...], "TimedConnection"]] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._ends = tuple((transport.get_extra_info(end) or ())[:2] for end in ("peername", "sockname"))
        self._abort, self.by_ends[self._ends] = transport.abort, self
        self.start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.by_ends.pop(self._ends, None)
        self.timer.cancel()

    def start_timer(self) -> None:
        self.timer = asyncio.get_running_loop().call_later(HEADER_SECONDS, self._abort)


def pausing_timers(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that a connection has no deadline from a request's headers until its answer starts."""

    async def paused(scope: Scope, receive: Receive, send: Send) -> None:
        connection = TimedConnection.by_ends.get((scope["client"], scope["server"]))
        if connection is None:  # The client has left already.
            return
        connection.timer.cancel()

        async def send_timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                connection.start_timer()
            await send(message)

        await app(scope, receive, send_timed)

    return paused
