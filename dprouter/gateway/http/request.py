"""A client's request, whose body may still be on its way."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dprouter.gateway.http.connection import Connection


@dataclass(slots=True, eq=False)
class Request:
    connection: Connection
    method: str
    path: str  # decoded
    query: str  # as it came
    headers: dict[bytes, bytes]  # by lower-case name
    is_http_1_1: bool
    keeps_alive: bool
    unread: bytearray = field(default_factory=bytearray)
    received: int = 0  # bytes of the body
    is_whole: bool = False

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace").strip()

    def take(self) -> bytes:
        """Return what has come of the body since the last call."""
        data = bytes(self.unread)
        self.unread.clear()
        return data
