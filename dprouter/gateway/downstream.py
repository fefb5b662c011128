"""The client's end of a streamed reply."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from aiohttp import HttpVersion11, web

from dprouter.gateway import cors

_HIGH_WATER = 64 * 1024
_LONGEST_SILENCE = 15
# Longer, since until the headers go an error can have its status. Proxies often allow 60 s.
_LONGEST_SILENCE_IN_QUEUE = 50
_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class ClientStream:
    """Writes events straight to the transport, which spares a task switch for every token."""

    def __init__(self, request: web.BaseRequest, request_id: str, origins: Sequence[str]) -> None:
        self._origins = origins
        self._request = request
        self._chunked = request.version >= HttpVersion11
        self._transport: asyncio.Transport | None = None
        self._held: list[bytes] = []
        self._quiet_seconds = 0
        self.headers = {"x-request-id": request_id}  # an attempt adds to them when it is accepted
        self.response: web.StreamResponse | None = None  # set at the commit point

    async def commit(self) -> None:
        """Send the headers and what was held. From here on, an error can only be an event."""
        if self.response is not None:
            return
        self.response = web.StreamResponse(headers=_HEADERS | self.headers)
        if self._origins:
            self.response.headers.update(cors.headers(self._request, self._origins))
        with contextlib.suppress(ConnectionError):
            await self.response.prepare(self._request)
            self._transport = self._request.transport
        held, self._held = self._held, []
        if held:
            self.write(b"".join(held))

    def write(self, events: bytes) -> bool:
        """Send events, and return whether the client is ready for more."""
        transport, self._quiet_seconds = self._transport, 0
        if transport is None:
            self._held.append(events)
            return False
        if transport.is_closing():
            return True  # aiohttp is about to cancel the handler
        transport.write(b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events)
        return transport.get_write_buffer_size() <= _HIGH_WATER

    async def pass_a_second(self) -> None:
        """Break a long silence with a comment, or a proxy on the way would give up."""
        self._quiet_seconds += 1
        is_queued = self.response is None and "x-dprouter-replica" not in self.headers
        if self._quiet_seconds >= (_LONGEST_SILENCE_IN_QUEUE if is_queued else _LONGEST_SILENCE):
            await self.commit()
            if self._transport and not self._transport.get_write_buffer_size():
                self.write(b": keep-alive\n\n")

    async def drain(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._request.writer.drain()

    async def finish(self, ending: bytes) -> web.StreamResponse:
        assert self.response is not None
        self._transport = None  # the connection may carry another request next
        with contextlib.suppress(ConnectionError):
            await self.response.write_eof(ending)
        return self.response
