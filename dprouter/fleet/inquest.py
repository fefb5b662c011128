"""What follows a failed request: the relay reports it, and the fleet says what it meant."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass, field

import msgspec

from dprouter.diagnosis.finding import Finding

_VERDICT_TIMEOUT = 15.0
_RECENT = 30.0


@dataclass(frozen=True)
class Suspect:
    """A request that was on the engine and had produced nothing: it was still in its prefill."""

    request: str
    prompt_tokens: int
    when: float = field(default_factory=time.monotonic)


class Inquest:
    """One for each run of an engine."""

    def __init__(self) -> None:
        self.opened = asyncio.Event()
        self.failure: Finding | None = None  # what ended the engine
        self.culprit: str | None = None  # the request that ran it out of memory
        self._suspects: deque[Suspect] = deque(maxlen=4096)
        self._decided = asyncio.Event()

    def report(self, suspect: Suspect | None = None) -> None:
        if suspect:
            self._suspects.append(suspect)
        if self.failure is None:
            self._decided.clear()
            self.opened.set()

    async def verdict(self) -> None:
        """Wait until the engine has been found well, or `failure` is known."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._decided.wait(), _VERDICT_TIMEOUT)

    def acquit(self) -> None:
        self.opened.clear()
        self._decided.set()

    def close(self, failure: Finding) -> Finding:
        """Record the engine's end, and return it with the guilty request named, if there is one."""
        recent = [s for s in self._suspects if time.monotonic() - s.when < _RECENT]
        if failure.cause == "gpu-out-of-memory" and recent:
            largest = max(recent, key=lambda suspect: suspect.prompt_tokens)
            self.culprit = largest.request
            blame = (
                f" The largest prompt it was reading was request {largest.request},"
                f" of about {largest.prompt_tokens:,} tokens."
            )
            failure = msgspec.structs.replace(failure, message=failure.message + blame)
        self.failure = failure
        self._decided.set()
        return failure
