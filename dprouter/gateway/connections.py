"""Clients' connections, until a request's head is whole: a time limit, and bad HTTP.

aiohttp has no hook for either, so this reads a few of its handler's private attributes.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dprouter.gateway.errors import ApiError

_LONGEST_LINE = 64 * 2**10
_MOST_HEADERS = 256


class Server(web.Server):
    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        def begin(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            # Bytes of its body that came just before this would pass for the next head.
            self._unfinished_heads.pop(cast(Connection, request.protocol), None)
            return handle(request)

        # A handler that is cancelled when its client leaves is what stops the engine's work.
        super().__init__(begin, handler_cancellation=True)
        self._unfinished_heads: dict[Connection, float] = {}  # by when each began, oldest first

    def __call__(self) -> Connection:
        return Connection(self, self._unfinished_heads)

    async def cut_off_slow_heads(self, read_timeout: Callable[[], float]) -> None:
        heads = self._unfinished_heads
        while True:
            await asyncio.sleep(1)
            patience, now = read_timeout(), time.monotonic()
            message = f"The request's headers took over {patience:g} s (`limits.read_timeout`)."
            for connection in [each for each, began in heads.items() if now - began > patience]:
                connection.refuse(ApiError(408, message, "request_timeout"))


class Connection(web.RequestHandler):
    __slots__ = ("_unfinished_heads",)

    def __init__(self, server: Server, unfinished_heads: dict[Connection, float]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # the intake does it, within bounds
            max_line_size=_LONGEST_LINE,
            max_field_size=_LONGEST_LINE,
            max_headers=_MOST_HEADERS,
        )
        self._unfinished_heads = unfinished_heads

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._unfinished_heads[self] = time.monotonic()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._unfinished_heads.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        heads_before = self._request_count
        super().data_received(data)
        if self._request_count != heads_before:
            self._unfinished_heads.pop(self, None)
            # What follows an unfinished body can only be a parse error, which its reader must hear.
            if (request := self._current_request) and not request.content.is_eof():
                request.content.set_exception(web.RequestPayloadError())
        elif self._current_request is None and data.strip():  # no request is being handled
            self._unfinished_heads.setdefault(self, time.monotonic())

    def refuse(self, error: ApiError) -> None:
        """Answer where there is no request to answer, and hang up."""
        self._unfinished_heads.pop(self, None)
        body = error.body()
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        if self.transport and not self.transport.is_closing():
            self.transport.write(head.encode() + body)
        self.force_close()

    def log_exception(self, *args: Any, **kw: Any) -> None:
        """A client's bad HTTP is its own business, and the parser's errors quote it."""
        if not isinstance(kw.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            super().log_exception(*args, **kw)
