"""One client's connection: its requests in order, each in a task that ends if the client leaves."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import math
import termios
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, cast

from dprouter.gateway.errors import ApiError
from dprouter.gateway.http.parser import RequestParser
from dprouter.gateway.http.request import Request
from dprouter.gateway.http.response import Response

if TYPE_CHECKING:
    from dprouter.gateway.http.server import Server

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_MOST_UNREAD = 2**20  # bytes of bodies, which the intake hasn't counted yet
LONGEST_IDLE = 3600.0
_LONGEST_LINGER = 10.0
_NEVER = math.inf


class Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._parser = RequestParser(self)
        self._request: Request | None = None  # the one being answered
        self._handler: asyncio.Task[None] | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._failure: ApiError | None = None  # why nothing more can be read
        self._is_listening = True
        self._is_paused = False
        self._awaited_since = server.clock()  # a head, or more of a body
        self._closes_at = _NEVER
        self.is_behind = False  # the client is not reading as fast as we write
        self.on_pace_change: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._failure, self._is_listening = None, False
        self._parser.drop_requests()
        if self._handler:
            self._handler.cancel()  # which is what stops the engine's work

    def data_received(self, data: bytes) -> None:
        if not self._is_listening:
            return
        parser = self._parser
        try:
            parser.feed(data)
        except ApiError as error:
            self._fail(error)
            return
        self._move_on()
        if parser.arriving or parser.requests:
            self._regulate_reads()

    def pause_writing(self) -> None:
        self.is_behind = True
        if self.on_pace_change:
            self.on_pace_change()

    def resume_writing(self) -> None:
        self.is_behind = False
        if self.on_pace_change:
            self.on_pace_change()
        elif self._request is None:
            self._take_next()

    async def read(self, request: Request) -> bytes:
        """Return more of the body, or nothing at its end."""
        while not (request.unread or request.is_whole):
            if self._failure:
                raise self._failure
            self._regulate_reads()
            self._awaited_since = self._server.clock()
            self._arrival = asyncio.get_running_loop().create_future()
            try:
                await self._arrival
            finally:
                self._awaited_since = _NEVER
        return request.take()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def head(self, status: int, content_type: str, headers: dict[str, str], framing: str) -> bytes:
        """Return the start of the reply to the current request."""
        request = self._request
        if request and not request.is_whole:
            request.keeps_alive = False
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        closing = "" if request and request.keeps_alive else "Connection: close\r\n"
        return (
            f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\nDate: {self._server.date}\r\n"
            f"Content-Type: {content_type}\r\n{framing}{lines}{closing}\r\n"
        ).encode("latin-1")

    def check_time(self, now: float, read_timeout: float) -> None:
        if now > self._closes_at and self.transport.is_closing():
            self.transport.abort()
        elif now > self._closes_at:
            self._closes_at = now + LONGEST_IDLE  # for a slow reader to get the rest
            self.transport.close()
        elif now - self._awaited_since > read_timeout:
            what = "No more of the body came for" if self._request else "The headers took over"
            message = f"{what} {read_timeout:g} s (`limits.read_timeout`)."
            self._fail(ApiError(408, message, "request_timeout"))

    @property
    def is_sending(self) -> bool:
        """Ask the kernel, since under TLS the transport doesn't tell of all that it holds."""
        with contextlib.suppress(OSError, AttributeError):  # it has just closed
            descriptor = self.transport.get_extra_info("socket").fileno()
            return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
        return False

    def close_when_answered(self) -> None:
        if self._request:
            self._request.keeps_alive = False
        else:
            self.transport.close()

    def _move_on(self) -> None:
        if self._request is None:
            self._take_next()
        elif self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _take_next(self) -> None:
        if self.is_behind or self.transport.is_closing():
            return  # or a client that never reads could pile up replies
        parser = self._parser
        if parser.requests:
            self._request = request = parser.requests.pop(0)
            self._awaited_since = self._closes_at = _NEVER
            self._handler = self._server.create_task(self._answer(request))
            if self._is_paused:
                self._regulate_reads()
        elif self._failure:
            failure, self._failure = self._failure, None
            self._send(failure.response())
            self._linger()
        elif parser.is_in_head and self._is_listening:
            self._awaited_since = min(self._awaited_since, self._server.clock())

    async def _answer(self, request: Request) -> None:
        try:
            if response := await self._server.handle(request):  # else it was streamed
                self._send(response, with_body=request.method != "HEAD")
        except BaseException:
            self.transport.abort()
            raise
        finally:
            self._request = self._handler = self.on_pace_change = None
        self._closes_at = self._server.clock() + LONGEST_IDLE
        if request.keeps_alive:
            self._take_next()
        elif request.is_whole and not self._parser.requests:
            self.transport.close()
        else:
            self._linger()

    def _send(self, response: Response, *, with_body: bool = True) -> None:
        body, status = response.body, response.status
        length = f"Content-Length: {len(body)}\r\n" if status != 204 else ""
        head = self.head(status, response.content_type, response.headers, length)
        self.write(head + body if with_body else head)

    def _regulate_reads(self) -> None:
        unread = sum([len(request.unread) for request in self._parser.requests])
        if self._request and not self._request.is_whole:
            unread += len(self._request.unread)
        if (unread > _MOST_UNREAD) != self._is_paused and not self.transport.is_closing():
            self._is_paused = not self._is_paused
            self.transport.pause_reading() if self._is_paused else self.transport.resume_reading()

    def _fail(self, error: ApiError) -> None:
        """The requests that came whole are answered first."""
        self._failure, self._is_listening, self._awaited_since = error, False, _NEVER
        self._move_on()

    def _linger(self) -> None:
        """Closing on unread bytes would reset the connection, and could destroy the reply."""
        self._failure, self._is_listening = None, False
        self._parser.drop_requests()
        self._closes_at = self._server.clock() + _LONGEST_LINGER
        self._regulate_reads()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()
