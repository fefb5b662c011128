"""What follows a failed request: the relay reports it, and the fleet says what it meant.

A request is found guilty of an engine's death at once if the cause is out-of-memory and it was the
largest prompt being read; otherwise at the second death that it is present at. So that the two
can be told apart, the likeliest suspects are tried again one at a time, "on probation".
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass, field

import msgspec

from dprouter.diagnosis.finding import Finding

_VERDICT_TIMEOUT = 60.0
_RECENT = 30.0
_PRIME_SUSPECTS = 16


@dataclass(frozen=True)
class Suspect:
    """A request that was on the engine, and had produced nothing."""

    request: str
    prompt_tokens: int
    in_prefill: bool
    seen_before: bool  # at another engine's death
    on_probation: bool
    when: float = field(default_factory=time.monotonic)


class Inquest:
    """One for each run of an engine."""

    def __init__(self) -> None:
        self.opened = asyncio.Event()
        self.reports = 0
        self.failure: Finding | None = None  # what ended the engine
        self.may_be_a_requests_doing = False
        self.culprit: str | None = None
        self.prime_suspects: set[str] = set()
        self._suspects: deque[Suspect] = deque(maxlen=4096)
        self._waiting: list[asyncio.Event] = []

    @property
    def is_pending(self) -> bool:
        return bool(self._waiting)

    def report(self) -> None:
        self.reports += 1
        self.opened.set()

    async def verdict(self, suspect: Suspect | None) -> None:
        """Report, and wait until the engine has been found well or `failure` is known."""
        self.report()
        if self.failure is None:
            self._suspects.extend([suspect] if suspect else [])
            self._waiting.append(decided := asyncio.Event())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(decided.wait(), _VERDICT_TIMEOUT)

    def hear(self) -> int:
        """Begin a hearing of the reports so far. Pass the result to `acquit`."""
        self.opened.clear()
        return len(self._waiting)

    def acquit(self, heard: int) -> None:
        for decided in self._waiting[:heard]:
            decided.set()
        del self._waiting[:heard]
        if not self._waiting:
            self._suspects.clear()

    def close(self, failure: Finding, *, from_outside: bool) -> Finding:
        """Record the engine's end, and return it with the guilty request named, if there is one."""
        self.may_be_a_requests_doing = not from_outside
        if not from_outside and (culprit := self._find_culprit(failure.cause)):
            self.culprit = culprit.request
            blame = (
                f" Request {culprit.request}, of about {culprit.prompt_tokens:,} tokens, did it."
            )
            failure = msgspec.structs.replace(failure, message=failure.message + blame)
        self.failure = failure
        self.acquit(len(self._waiting))
        return failure

    def _find_culprit(self, cause: str) -> Suspect | None:
        present = [s for s in self._suspects if time.monotonic() - s.when < _RECENT]
        present.sort(key=lambda suspect: (suspect.prompt_tokens, suspect.when), reverse=True)
        reading = [suspect for suspect in present if suspect.in_prefill]
        self.prime_suspects = {suspect.request for suspect in reading[:_PRIME_SUSPECTS]}
        if cause == "gpu-out-of-memory" and reading:
            return reading[0]
        repeated = [suspect for suspect in present if suspect.seen_before]
        return max(repeated, key=lambda suspect: suspect.on_probation, default=None)
