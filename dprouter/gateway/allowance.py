"""A key's limits on requests, tokens and concurrency."""

from __future__ import annotations

import math
import time

from dprouter.config.keys import KeyLimits
from dprouter.gateway.errors import ApiError


class _Bucket:
    """Holds a minute's worth. It counts what is spent, so that its limit can change under it."""

    def __init__(self) -> None:
        self.spent = 0.0
        self._counted = time.monotonic()

    def seconds_until(self, needed: float, per_minute: int) -> float:
        now = time.monotonic()
        self.spent = max(self.spent - (now - self._counted) * per_minute / 60, 0)
        self._counted = now
        return (self.spent + needed - per_minute) * 60 / per_minute


class Allowance:
    """Tokens are booked by estimate and settled by usage, so one large request can overdraw."""

    def __init__(self) -> None:
        self.limits = KeyLimits()
        self._open = 0
        self._requests = _Bucket()
        self._tokens = _Bucket()

    def admit(self, tokens: int) -> None:
        limits = self.limits
        if limits.concurrency and self._open >= limits.concurrency:
            raise _over(f"{limits.concurrency} requests at once", 1)
        if (most := limits.requests_per_minute) and (
            wait := self._requests.seconds_until(1, most)
        ) > 0:
            raise _over(f"{most} requests a minute", wait)
        if (most := limits.tokens_per_minute) and (wait := self._tokens.seconds_until(1, most)) > 0:
            raise _over(f"{most} tokens a minute", wait)
        self._open += 1
        self._requests.spent += bool(limits.requests_per_minute)
        self._tokens.spent += tokens if limits.tokens_per_minute else 0

    def settle(self, booked: int, used: int) -> None:
        self._open -= 1
        if most := self.limits.tokens_per_minute:
            self._tokens.seconds_until(0, most)
            self._tokens.spent = max(self._tokens.spent + used - booked, 0)


def _over(limit: str, wait: float) -> ApiError:
    message = f"This key is at its limit of {limit}."
    return ApiError(429, message, "rate_limit_exceeded", retry_after=math.ceil(wait))
