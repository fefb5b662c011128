"""The few fields of engines' replies and events that the gateway reads."""

from __future__ import annotations

from typing import Any

import msgspec


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    """Under the names of all three APIs."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def prompt(self) -> int:
        apart = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return max(self.prompt_tokens or (self.input_tokens or 0) + apart, 0)

    @property
    def answer(self) -> int:
        return max(self.completion_tokens or self.output_tokens or 0, 0)

    @property
    def cached(self) -> int | None:
        """None where the engine doesn't say, which is no sign of a miss."""
        details = self.prompt_tokens_details or self.input_tokens_details
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        return cached and max(cached, 0)

    def updated(self, later: Usage) -> Usage:
        given = {k: v for k, v in msgspec.structs.asdict(later).items() if v is not None}
        return msgspec.structs.replace(self, **given)


class Summary(msgspec.Struct):
    """Of a whole reply, or of the one that an event describes."""

    id: str | None = None
    usage: Usage | None = None
    error: Any = None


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
    type: str = ""
    message: Summary | str | None = None
    response: Summary | None = None


_decode_summary = msgspec.json.Decoder(Summary).decode
decode_event = msgspec.json.Decoder(Event).decode


def summary_of(reply: bytes) -> Summary:
    try:
        return _decode_summary(reply)
    except (ValueError, RecursionError):
        return Summary()


def payload_of(event: bytes) -> bytes:
    """Return an event's data. llama.cpp's older builds send a failure in an `error` field."""
    lines = (line.partition(b":") for line in event.split(b"\n"))
    return b"\n".join(
        b'{"error":%b}' % value if name == b"error" else value.strip()
        for name, _, value in lines
        if name in (b"data", b"error")
    )
