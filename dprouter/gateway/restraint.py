"""What keeps retries from making things worse."""

from __future__ import annotations

import hashlib
import time

from dprouter.gateway.errors import ApiError

_MOST_SAVED = 20.0
_EARNED_PER_CALL = 0.1
_EARNED_PER_SECOND = 1.0
_QUARANTINE_SECONDS = 600.0


class RetryBudget:
    """For errors from engines that are alive, which may mean overload. A death costs nothing."""

    def __init__(self) -> None:
        self._left = _MOST_SAVED
        self._counted = time.monotonic()

    def note_call(self) -> None:
        if self._left < _MOST_SAVED:
            self._left += _EARNED_PER_CALL

    def spend(self, cost: float) -> bool:
        now = time.monotonic()
        self._left = min(self._left + (now - self._counted) * _EARNED_PER_SECOND, _MOST_SAVED)
        self._counted = now
        if self._left < cost:
            return False
        self._left -= cost
        return True


class Quarantine:
    """The bodies of requests that have killed engines."""

    def __init__(self) -> None:
        self._cases: dict[bytes, tuple[float, str]] = {}

    def add(self, body: bytes, cause: str) -> None:
        self._cases[hashlib.blake2b(body).digest()] = (
            time.monotonic() + _QUARANTINE_SECONDS,
            cause,
        )

    def check(self, body: bytes) -> None:
        if not self._cases:
            return
        now = time.monotonic()
        self._cases = {digest: case for digest, case in self._cases.items() if case[0] > now}
        if case := self._cases.get(hashlib.blake2b(body).digest()):
            message = (
                f"This request brought an engine down ({case[1]}), and is refused for "
                f"{case[0] - now:.0f} s. Change it: a shorter prompt often helps."
            )
            error = ApiError(400, message, "request_kills_engine")
            error.headers["x-should-retry"] = "false"
            raise error
