"""Makes a second replica's stream read as the rest of the first one's. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from dprouter.gateway.streams.shapes import payload_of

_IDENTITY = ("id", "created", "object", "model", "system_fingerprint")
_MAX_STOPS, _LONGEST_STOP = 64, 256  # that are watched for across the join
_OF_THE_PROMPT = ("prompt_token_ids", "prompt_text")


class Splice:
    def __init__(
        self, first_event: bytes, said: str, kept: str, tokens: int, stops: Sequence[str]
    ) -> None:
        """`said` has reached the client. The engine goes on from `kept`, which is `tokens` long."""
        first = _parse(first_event) or {}
        self._identity = {name: first[name] for name in _IDENTITY if name in first}
        self._is_chat = any("delta" in choice for choice in first.get("choices") or ())
        self._repeated = said[len(kept) :]
        self._tokens = tokens
        # The engine sees only its own output, so it would miss a stop that began before the join.
        self._stop_endings = {
            stop[cut:]
            for stop in stops[:_MAX_STOPS]
            if len(stop) <= _LONGEST_STOP
            for cut in range(1, len(stop))
            if said.endswith(stop[:cut])
        }
        self._held: list[bytes] = []
        self._held_text = ""
        self.new_tokens = 0
        self.stopped = False

    def feed(self, events: bytes) -> bytes:
        for raw in filter(None, events.split(b"\n\n")):
            event = _parse(raw)
            if self.stopped or event is None or not self._rewrite(event):
                continue
            self._held.append(_encode(event))
            if self._stop_endings:
                self._watch_for_stop(event)
        if self._stop_endings and not self.stopped:
            return b""
        held, self._held = self._held, []
        return b"".join(held)

    def ending(self, reason: str) -> bytes:
        nothing: dict[str, Any] = {"delta": {}} if self._is_chat else {"text": ""}
        choice = {"index": 0, **nothing, "finish_reason": reason}
        return _encode(self._identity | {"choices": [choice]})

    def usage(self, prompt_tokens: int) -> bytes:
        """An event for an answer that no engine gave the counts of."""
        counts = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens + self.new_tokens,
        }
        usage = counts | {"total_tokens": sum(counts.values())}
        return _encode(self._identity | {"choices": [], "usage": usage})

    def _rewrite(self, event: dict[str, Any]) -> bool:
        """Return whether the event still has something to say."""
        event |= self._identity
        for name in _OF_THE_PROMPT:
            event.pop(name, None)
        says_something = False
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            delta.pop("role", None)
            holder, field = (delta, "content") if "delta" in choice else (choice, "text")
            if text := holder.get(field):
                self.new_tokens += 1
                holder[field] = self._without_repeats(text)
            says_something |= bool(any(delta.values()) or choice.get("text"))
            says_something |= bool(choice.get("finish_reason"))
        if isinstance(usage := event.get("usage"), dict):
            self._move_tokens_to_the_answer(usage)
        return says_something or (bool(usage) and not event.get("choices"))

    def _without_repeats(self, text: str) -> str:
        while text and self._repeated[:1] == text[0]:
            text, self._repeated = text[1:], self._repeated[1:]
        if text:
            self._repeated = ""
        return text

    def _move_tokens_to_the_answer(self, usage: dict[str, Any]) -> None:
        usage["prompt_tokens"] = max((usage.get("prompt_tokens") or 0) - self._tokens, 0)
        usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + self._tokens
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])

    def _watch_for_stop(self, event: dict[str, Any]) -> None:
        choice = (event.get("choices") or [{}])[0]
        self._held_text += choice.get("text") or (choice.get("delta") or {}).get("content") or ""
        if self._held_text.startswith(tuple(self._stop_endings)):
            self._held, self.stopped = [self.ending("stop")], True
        elif choice.get("finish_reason"):
            self._stop_endings = set()
        else:
            self._stop_endings = {
                end for end in self._stop_endings if end.startswith(self._held_text)
            }


def _parse(event: bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(payload_of(event), type=dict[str, Any])
    except (ValueError, RecursionError):
        return None


def _encode(event: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)
