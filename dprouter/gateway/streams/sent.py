"""What a stream has told the client so far, in case another replica has to go on from there."""

from __future__ import annotations

from typing import Any

import msgspec

from dprouter.gateway.streams.shapes import payload_of

_BATCH_BYTES = 8192
_MAX_TEXT = 4 * 2**20  # characters, of one stream
_MAX_ALL_TEXT = 256 * 2**20


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] = []


_decoder = msgspec.json.Decoder(_Event)


class TextBudget:
    """Shared by all streams."""

    def __init__(self) -> None:
        self.left = _MAX_ALL_TEXT


class Sent:
    """Events pile up as bytes, and are boiled down to their text a batch at a time."""

    __slots__ = ("_budget", "_events", "_pieces", "_size", "first", "obstacle", "text_events")

    def __init__(self, budget: TextBudget) -> None:
        self._budget = budget
        self._events = bytearray()
        self._pieces: list[str] = []
        self._size = 0
        self.first = b""  # the first event, which has the stream's id
        self.text_events = 0
        self.obstacle: str | None = None  # why the stream can't be continued

    def add(self, events: bytes, stands_for: int = 1) -> None:
        """One event may hold the text of several."""
        self._events += events
        self.text_events += stands_for - 1
        if len(self._events) > _BATCH_BYTES:
            self._compact()

    @property
    def is_empty(self) -> bool:
        return not (self.first or self._events)

    def text(self) -> str:
        self._compact()
        return "".join(self._pieces)

    def forget(self) -> None:
        self._budget.left += self._size
        self._pieces, self._size = [], 0

    def _compact(self) -> None:
        events, self._events = bytes(self._events), bytearray()
        self.first = self.first or events.partition(b"\n\n")[0]
        if events and not self.obstacle:
            self.obstacle = self._keep_text_of(events)
            if self.obstacle:
                self.forget()

    def _keep_text_of(self, events: bytes) -> str | None:
        try:
            choices = [choice for event in _decode(events) for choice in event.choices]
        except (ValueError, RecursionError):
            return "its events are of an unknown shape"
        deltas = [choice.delta for choice in choices if choice.delta]
        if any(delta.tool_calls or delta.function_call for delta in deltas):
            return "a tool call was under way"
        if any(delta.reasoning or delta.reasoning_content for delta in deltas):
            return "it has reasoning output"
        texts = [d.content for d in deltas if d.content] or [c.text for c in choices if c.text]
        self.text_events += len(texts)
        self._pieces.append(piece := "".join(texts))
        self._size += len(piece)
        self._budget.left -= len(piece)
        is_too_long = self._size > _MAX_TEXT or self._budget.left < 0
        return "it was too long to keep" if is_too_long else None


def _decode(events: bytes) -> list[_Event]:
    try:
        return _decoder.decode_lines(events[5:].replace(b"\n\ndata:", b"\n"))
    except msgspec.DecodeError:  # there are comments or other fields among them
        payloads = filter(None, map(payload_of, events.split(b"\n\n")))
        return [_decoder.decode(payload) for payload in payloads]
