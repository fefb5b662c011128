"""The fast lane: most of a stream's events are the last one again, with another text.

Such an event can't end the answer or report a failure. So it needs no search and no parser, only
a comparison with the bytes around the text, and that also gives the text, which a resume needs.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from dprouter.engine.endpoint import Endpoint
from dprouter.gateway.streams.downstream import ClientStream
from dprouter.gateway.streams.events import may_matter
from dprouter.gateway.streams.sent import Sent
from dprouter.routing.ledger import Lease

_TEXT = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments)": ?"((?:[^"\\]|\\.)++)"'
)
_QUOTE = ord('"')
_LONGEST_EVENT = 1024
_MOST_TEXT = 2048  # bytes, before `Sent` gets them and counts them against its budget
_CHECK_INTERVAL = 1.0  # seconds, between reads that go the long way, past the pacer

# An HTTP chunk's first line, by the length of the whole chunk.
_SIZE_LINES = {len(line) + size + 2: line for size in range(2048) if (line := b"%x\r\n" % size)}


def around_text(events: bytes) -> tuple[bytes, bytes] | None:
    """Return what is before and after the text of the last event, if it is a plain token."""
    event = events[:-2].rpartition(b"\n\n")[2] + b"\n\n"
    if len(event) > _LONGEST_EVENT or may_matter(event) or not (found := _TEXT.search(event)):
        return None
    before, after = event[: found.start(1)], event[found.end(1) :]
    return None if _TEXT.search(after) else (before, after)


def _is_one_string(text: bytes) -> bool:
    return _QUOTE not in text.replace(b"\\\\", b"").replace(b'\\"', b"")


class FastLane:
    def __init__(
        self,
        around: tuple[bytes, bytes],
        client: ClientStream,
        lease: Lease[Endpoint],
        clock: Callable[[], float],
    ) -> None:
        self._before, self._after = around
        self._after_in_chunk = self._after + b"\r\n"
        self._overhead = len(self._before) + len(self._after)
        self._client = client
        self._lease = lease
        self._clock = clock
        self._check_at = clock() + _CHECK_INTERVAL
        self._text = bytearray()  # as it stands in JSON
        self.tokens = 0

    def carry_chunk(self, chunk: bytes) -> bool:
        """Pass on an engine's read as it is, if it is one whole chunk that holds one token."""
        event = chunk.removeprefix(_SIZE_LINES.get(len(chunk), b""))
        text = event.removeprefix(self._before).removesuffix(self._after_in_chunk)
        fits = text and len(event) - len(text) - 2 == self._overhead and len(event) < len(chunk)
        now, client = self._clock(), self._client
        if not fits or now > self._check_at or client.transport.is_closing():
            return False
        if _QUOTE in text and not _is_one_string(text):
            return False
        client.transport.write(chunk)
        client.quiet_seconds = 0
        self._text += text
        self.tokens += 1
        self._lease.progress(1, now)
        return True

    def carry(self, events: bytes, now: float) -> bool:
        """Pass on any number of events, if they are all tokens."""
        before, after = self._before, self._after
        if not (events.startswith(before) and events.endswith(after)) or before + after in events:
            return False
        text = events[len(before) : -len(after)].replace(after + before, b"")
        if not (text and _is_one_string(text)) or len(self._text) > _MOST_TEXT:
            return False
        tokens = (len(events) - len(text)) // self._overhead
        self._client.write(events)
        self._text += text
        self.tokens += tokens
        self._lease.progress(tokens, now)
        self._check_at = now + _CHECK_INTERVAL
        return True

    def close(self, sent: Sent) -> None:
        if self.tokens:
            sent.add(self._before + self._text + self._after, stands_for=self.tokens)
