"""Turns an engine's event stream into the client's. No I/O: bytes in, whole events out.

Events before the first content are held, so that the request can still move elsewhere unseen.
From then on events pass unparsed, except the few that say how the answer ends. An error event
and `[DONE]` are never passed on: the relay writes the ending once it knows the outcome.
"""

from __future__ import annotations

import re

import msgspec

from dprouter.gateway.errors import ApiError, engine_error
from dprouter.gateway.streams.shapes import Event, Summary, Usage, decode_event, payload_of

DONE = b"data: [DONE]\n\n"

# Quotes inside JSON strings are escaped, so a model's text seldom matches; a match is only parsed.
# All begin with a quote, which makes the search three times as fast. `[DONE]` is sought apart.
_has_marker = re.compile(
    rb'"(?:error"|usage": ?\{|finish_reason": ?"|message_stop"|response\.(?:compl|incompl|fail))'
).search
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_CARRIAGE_RETURN = ord("\r")
_INTERRUPTIONS = ("abort", "error")


def may_matter(events: bytes) -> bool:
    """Whether any of them might say how the answer ends."""
    return bool(_has_marker(events)) or events.find(b"[DONE]") >= 0


class EventFilter:
    def __init__(self, *, choices: int, keep_usage: bool) -> None:
        self._unfinished = choices
        self._keep_usage = keep_usage
        self._partial = b""
        self._held: list[bytes] = []
        self._done = False
        self.started = False
        self.error: ApiError | None = None
        self.usage: Usage | None = None
        self.response_id: str | None = None

    @property
    def complete(self) -> bool:
        return self._unfinished <= 0 or (self._done and self.error is None)

    @property
    def is_at_rest(self) -> bool:
        """Whether a plain token that came next would pass as it is."""
        return self.started and not (self._done or self._partial)

    def feed(self, data: bytes) -> bytes:
        if _CARRIAGE_RETURN in data:
            data = data.replace(b"\r", b"")
        if self._partial:
            data, self._partial = self._partial + data, b""
        if not data.endswith(b"\n\n"):
            whole, separator, self._partial = data.rpartition(b"\n\n")
            data = whole + separator
        if self.started and not (self._done or may_matter(data)):
            return data
        return b"".join([self._sift(event) for event in data.split(b"\n\n") if event])

    def accept_end(self) -> bytes:
        """Take a clean end for a whole answer, and return what was still held."""
        self._done = True
        return b"" if self.error else b"".join(self._held)

    def _sift(self, event: bytes) -> bytes:
        if self._done:
            return b""
        if self.started and not may_matter(event):
            return event + b"\n\n"
        if not self._passes(payload_of(event)):
            return b""
        self._held.append(event + b"\n\n")
        if not self.started:
            return b""
        released, self._held = self._held, []
        return b"".join(released)

    def _passes(self, payload: bytes) -> bool:
        """Note what an event says about the answer, and return whether the client gets it."""
        if not payload:
            return self.started  # a comment
        if payload == b"[DONE]":
            self._done = True
            return False
        try:
            event = decode_event(payload)
        except (ValueError, RecursionError):
            self.started = True  # not a shape we know, so the client is the judge
            return True

        choices = event.choices or ()
        if event.error or "error" in (event.object, event.type):
            self.error = engine_error(payload)
        elif event.response and event.type == "response.failed":
            self.error = engine_error(msgspec.json.encode(event.response.error))
        elif any(choice.finish_reason in _INTERRUPTIONS for choice in choices):
            self.error = ApiError(502, "The engine aborted the request.", "engine_failed")
        if self.error:
            self._done = True
            return False
        if event.type:
            self._note_typed(event)
            return True

        self._unfinished -= sum(bool(choice.finish_reason) for choice in choices)
        has_content = event.choices is None or any(choice.has_content for choice in choices)
        self.started = self.started or has_content
        if event.usage:
            self.usage = event.usage
            return self._keep_usage or bool(choices)
        return True

    def _note_typed(self, event: Event) -> None:
        """For the Messages and Responses APIs."""
        whole = event.response or (event.message if isinstance(event.message, Summary) else None)
        if usage := event.usage or (whole and whole.usage):
            self.usage = self.usage.updated(usage) if self.usage else usage
        if event.response:
            self.response_id = event.response.id
        if event.type in _LAST_EVENTS:
            self._unfinished = 0
        self.started = self.started or event.type.endswith("delta") or self.complete
