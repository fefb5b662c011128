"""A request's JSON body, read one level deep so that every value stays the bytes that came."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from dprouter.gateway.errors import ApiError

T = TypeVar("T")
Buffer = bytes | memoryview

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Body:
    __slots__ = ("data", "fields")
    content_type = "application/json"

    def __init__(self, data: bytes) -> None:
        self.data = data.removeprefix(codecs.BOM_UTF8)
        try:
            self.fields = _decode_fields(self.data)
        except (ValueError, RecursionError) as error:
            raise ApiError(
                400, f"The body is not a JSON object: {error}", "invalid_json"
            ) from error

    def get(self, name: str, kind: type[T]) -> T | None:
        """Return a field, or None if it is absent or of another kind: the engine judges those."""
        raw = self.fields.get(name)
        if raw is None:
            return None
        try:
            return msgspec.json.decode(raw, type=kind, strict=False)
        except (ValueError, RecursionError):
            return None

    @property
    def size(self) -> int:
        return len(self.data)

    def with_fields(self, changes: Mapping[str, Any]) -> list[Buffer]:
        """Return the body with some fields set, in pieces that are not copies."""
        if not changes:
            return [self.data]
        if self.fields and self.fields.keys().isdisjoint(changes):
            additions = msgspec.json.encode(changes)[1:]
            return [memoryview(self.data)[: self.data.rindex(b"}")], b"," + additions]
        return [msgspec.json.encode({**self.fields, **changes})]
