"""What keeps retries from making things worse."""

from __future__ import annotations

import hashlib
import math
import time
from typing import NamedTuple

from dprouter.gateway.errors import ApiError

_MOST_SAVED = 20.0
_EARNED_PER_CALL = 0.1
_EARNED_PER_SECOND = 1.0
_QUARANTINE_SECONDS = 600.0
_PAUSE_SECONDS = 120.0


class RetryBudget:
    """For errors from engines that are alive, which may mean overload. A death costs nothing."""

    def __init__(self) -> None:
        self._left = _MOST_SAVED
        self._counted = time.monotonic()

    def note_call(self) -> None:
        if self._left < _MOST_SAVED:
            self._left += _EARNED_PER_CALL

    def spend(self) -> bool:
        now = time.monotonic()
        self._left = min(self._left + (now - self._counted) * _EARNED_PER_SECOND, _MOST_SAVED)
        self._counted = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class _Case(NamedTuple):
    cause: str | None  # None while it is only in doubt
    refused_until: float
    known_until: float


class Quarantine:
    """The bodies of requests that have killed engines, or were there when several died."""

    def __init__(self) -> None:
        self._cases: dict[bytes, _Case] = {}

    def add(self, body: bytes, cause: str) -> None:
        until = time.monotonic() + _QUARANTINE_SECONDS
        self._cases[hashlib.blake2b(body).digest()] = _Case(cause, until, until)

    def doubt(self, body: bytes) -> None:
        """Its client may retry it once. After another death, it has to pause."""
        now, pause = time.monotonic(), _PAUSE_SECONDS if self.knows(body) else 0
        case = _Case(None, now + pause, now + _QUARANTINE_SECONDS)
        self._cases[hashlib.blake2b(body).digest()] = case

    def knows(self, body: bytes) -> bool:
        return self._case_of(body) is not None

    def check(self, body: bytes) -> None:
        case = self._case_of(body)
        if case is None or (left := math.ceil(case.refused_until - time.monotonic())) <= 0:
            return
        if case.cause is None:
            message = f"Several engines died while they ran this request. Try again in {left} s."
            raise ApiError(503, message, "engine_failed", retry_after=left)
        message = (
            f"This request brought an engine down ({case.cause}), and is refused for "
            f"{left} s. Change it: a shorter prompt often helps."
        )
        error = ApiError(400, message, "request_kills_engine")
        error.headers["x-should-retry"] = "false"
        raise error

    def _case_of(self, body: bytes) -> _Case | None:
        if not self._cases:
            return None
        now = time.monotonic()
        self._cases = {key: case for key, case in self._cases.items() if case.known_until > now}
        return self._cases.get(hashlib.blake2b(body).digest())
