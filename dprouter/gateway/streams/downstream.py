"""The client's end of a streamed reply."""

from __future__ import annotations

from collections.abc import Sequence

from dprouter.gateway import cors
from dprouter.gateway.http.request import Request

_LONGEST_SILENCE = 15
# Longer, since until the headers go an error can have its status. Proxies often allow 60 s.
_LONGEST_SILENCE_IN_QUEUE = 50
_CONTENT_TYPE = "text/event-stream; charset=utf-8"
_UNBUFFERED = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
_CHUNKED = "Transfer-Encoding: chunked\r\n"
_LAST_CHUNK = b"0\r\n\r\n"


class ClientStream:
    """The first write is the commit point: from there on, an error can only be an event."""

    def __init__(self, request: Request, request_id: str, origins: Sequence[str]) -> None:
        self._origins = origins
        self._request = request
        self.is_chunked = request.is_http_1_1
        self.transport = request.connection.transport
        self.quiet_seconds = 0
        self.connection = request.connection
        self.headers = {"x-request-id": request_id}  # an attempt adds to them when it is accepted
        self.is_committed = False

    def write(self, events: bytes, tail: bytes = b"") -> None:
        self.quiet_seconds = 0
        if self.is_chunked:
            events = b"%x\r\n%b\r\n%b" % (len(events), events, tail) if events else tail
        if not self.is_committed:
            events = self._commit() + events
        self.connection.write(events)

    def finish(self, ending: bytes) -> None:
        self.write(ending, _LAST_CHUNK)

    def pass_a_second(self) -> None:
        """Break a long silence with a comment, or a proxy on the way would give up."""
        self.quiet_seconds += 1
        is_queued = not self.is_committed and "x-dprouter-replica" not in self.headers
        longest = _LONGEST_SILENCE_IN_QUEUE if is_queued else _LONGEST_SILENCE
        if self.quiet_seconds >= longest and not self.transport.get_write_buffer_size():
            self.write(b": keep-alive\n\n")

    def _commit(self) -> bytes:
        self.is_committed, request, headers = True, self._request, self.headers
        request.keeps_alive &= request.method != "HEAD"  # its client expects no body
        if self._origins:
            headers = headers | cors.headers(request, self._origins)
        framing = _UNBUFFERED + _CHUNKED if self.is_chunked else _UNBUFFERED
        return self.connection.head(200, _CONTENT_TYPE, headers, framing)
