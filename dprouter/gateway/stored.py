"""Which replica holds each stored response of the Responses API."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

_REMEMBERED = 100_000


class Holder(NamedTuple):
    pool: str
    replica: str
    tenant: str


class StoredResponses:
    def __init__(self) -> None:
        self._holders: OrderedDict[str, Holder] = OrderedDict()

    def remember(self, response: str, holder: Holder) -> None:
        self._holders[response[:200]] = holder
        if len(self._holders) > _REMEMBERED:
            self._holders.popitem(last=False)

    def holder_of(self, response: str) -> Holder | None:
        if response in self._holders:
            self._holders.move_to_end(response)
        return self._holders.get(response)
