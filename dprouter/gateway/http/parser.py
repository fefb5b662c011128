"""Turns a connection's bytes into requests. No I/O."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import unquote

import httptools

from dprouter.gateway.errors import ApiError
from dprouter.gateway.http.request import Request

if TYPE_CHECKING:
    from dprouter.gateway.http.connection import Connection

LONGEST_HEAD = 128 * 2**10
MOST_HEADERS = 256
MOST_PIPELINED = 32


class RequestParser:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._llhttp = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._header_count = 0
        self._since_progress = 0  # bytes, which the parser may be hoarding
        self.is_in_head = False
        self.arriving: Request | None = None  # the one whose body is unfinished
        self.requests: list[Request] = []  # for the connection to take

    def feed(self, data: bytes) -> None:
        """Raise `ApiError` if no more can be read. The requests before that stand."""
        while data:
            self._since_progress += len(data)
            try:
                self._llhttp.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                # Its message would quote the client.
                cause = error.__context__
                raise cause if isinstance(cause, ApiError) else _malformed() from None
        if self._since_progress > LONGEST_HEAD:
            raise _head_too_large()

    def drop_requests(self) -> None:
        """Let go of the bodies now, and not when the garbage collector next comes round."""
        self.arriving = None
        self.requests.clear()

    def _decline_upgrade(self) -> bytes:
        """Return the head without its offer, to be parsed again.

        Java's clients offer HTTP/2 unasked, and llhttp then skips the body.
        """
        method, version = self._llhttp.get_method(), self._llhttp.get_http_version().encode()
        if self._headers.pop(b"upgrade", None) is None or method == b"CONNECT":
            raise _malformed()
        lines = b"".join([b"%b: %b\r\n" % header for header in self._headers.items()])
        self._llhttp = httptools.HttpRequestParser(self)
        self._since_progress = 0
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, lines)

    def on_message_begin(self) -> None:
        self._target, self._headers, self._header_count, self.is_in_head = b"", {}, 0, True

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.is_in_head:  # and not a trailer
            self._headers.setdefault(name.lower(), value)
            self._header_count += 1
            if self._header_count > MOST_HEADERS:
                raise _head_too_large()

    def on_headers_complete(self) -> None:
        llhttp, headers = self._llhttp, self._headers
        if self._since_progress > LONGEST_HEAD and _size(self._target, headers) > LONGEST_HEAD:
            raise _head_too_large()
        if llhttp.should_upgrade():
            return
        if len(self.requests) >= MOST_PIPELINED:
            message = f"More than {MOST_PIPELINED} requests are waiting on this connection."
            raise ApiError(429, message, "too_many_pipelined", retry_after=1)
        url = httptools.parse_url(self._target)
        is_http_1_1 = llhttp.get_http_version() == "1.1"
        self.arriving = Request(
            self._connection,
            llhttp.get_method().decode(),
            unquote((url.path or b"/").decode(errors="replace")),
            url.query.decode(errors="replace") if url.query else "",
            headers,
            is_http_1_1,
            is_http_1_1 and llhttp.should_keep_alive(),
        )
        self.requests.append(self.arriving)
        self._since_progress, self.is_in_head = 0, False

    def on_body(self, data: bytes) -> None:
        assert self.arriving
        self.arriving.unread += data
        self.arriving.received += len(data)
        self._since_progress = 0

    def on_message_complete(self) -> None:
        if self.arriving:
            self.arriving.is_whole, self.arriving = True, None
            self._since_progress = 0


def _size(target: bytes, headers: dict[bytes, bytes]) -> int:
    return len(target) + sum(len(name) + len(value) for name, value in headers.items())


def _malformed() -> ApiError:
    return ApiError(400, "The request is not valid HTTP/1.1.", "invalid_http")


def _head_too_large() -> ApiError:
    message = f"A request may have {MOST_HEADERS} headers, of {LONGEST_HEAD} bytes in all."
    return ApiError(431, message, "headers_too_large")
