"""Turns an engine's event stream into the client's. No I/O: bytes in, whole events out.

Events before the first content are held, so that the request can still move elsewhere unseen.
From then on events pass unparsed, except the few that say how the answer ends. An error event
and `[DONE]` are never passed on: the relay writes the ending once it knows the outcome.
"""

from __future__ import annotations

import re
from typing import Any

import msgspec

from dprouter.gateway.errors import ApiError, engine_error

DONE = b"data: [DONE]\n\n"

# Quotes inside JSON strings are escaped, so a model's text seldom matches; a match is only parsed.
_may_end_answer = re.compile(rb'"(?:error"|usage": ?\{|finish_reason": ?")|\[DONE\]').search
_INTERRUPTIONS = ("abort", "error")


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None


class Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def has_content(self) -> bool:
        delta = self.delta or {}
        return bool(self.text or self.finish_reason or any(delta[k] for k in delta if k != "role"))


class Event(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None


class _Reply(msgspec.Struct):
    usage: Usage | None = None


_decode_reply = msgspec.json.Decoder(_Reply).decode
_decode_event = msgspec.json.Decoder(Event).decode


def usage_in(reply: bytes) -> Usage | None:
    try:
        return _decode_reply(reply).usage
    except (ValueError, RecursionError):
        return None


def payload_of(event: bytes) -> bytes:
    """Return an event's data. llama.cpp's older builds send a failure in an `error` field."""
    lines = (line.partition(b":") for line in event.split(b"\n"))
    return b"\n".join(
        b'{"error":%b}' % value if name == b"error" else value.strip()
        for name, _, value in lines
        if name in (b"data", b"error")
    )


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

    @property
    def complete(self) -> bool:
        return self._unfinished <= 0 or (self._done and self.error is None)

    def feed(self, data: bytes) -> bytes:
        if b"\r" in data:
            data = data.replace(b"\r", b"")
        if self._partial:
            data, self._partial = self._partial + data, b""
        if not data.endswith(b"\n\n"):
            whole, separator, self._partial = data.rpartition(b"\n\n")
            data = whole + separator
        if self.started and not self._done and not _may_end_answer(data):
            return data
        return b"".join([self._sift(event) for event in data.split(b"\n\n") if event])

    def _sift(self, event: bytes) -> bytes:
        if self._done:
            return b""
        if self.started and not _may_end_answer(event):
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
            event = _decode_event(payload)
        except (ValueError, RecursionError):
            self.started = True  # not a shape we know, so the client is the judge
            return True

        choices = event.choices or ()
        if event.error or event.object == "error":
            self.error = engine_error(payload)
        elif any(choice.finish_reason in _INTERRUPTIONS for choice in choices):
            self.error = ApiError(502, "The engine aborted the request.", "engine_failed")
        if self.error:
            self._done = True
            return False

        self._unfinished -= sum(bool(choice.finish_reason) for choice in choices)
        self.started = self.started or any(choice.has_content for choice in choices)
        if event.usage:
            self.usage = event.usage
            return self._keep_usage or bool(choices)
        return True
