"""A request's JSON body, read one level deep so that every value stays the bytes that came."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from dprouter.gateway.errors import ApiError

T = TypeVar("T")
Buffer = bytes | memoryview
Spans = dict[str, slice]  # where in a body each field's value is

MAX_FIELDS = 1000

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Body:
    __slots__ = ("data", "fields", "identity")
    content_type = "application/json"

    def __init__(self, data: bytes) -> None:
        data = data.removeprefix(codecs.BOM_UTF8)
        self.data: Buffer = data
        self.identity = data  # equal for equal bodies, and never too long to hash
        try:
            self.fields = _decode_fields(data)
        except ValueError as error:
            raise ApiError(400, f"The body is not a JSON object: {error}", "invalid_json") from None
        except RecursionError:
            raise ApiError(400, "The body's JSON is nested too deeply.", "invalid_json") from None
        if len(self.fields) > MAX_FIELDS:
            raise too_many_fields()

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
        """Return the body with some fields set, in pieces."""
        if not changes:
            return [self.data]
        if self.fields and self.fields.keys().isdisjoint(changes):
            additions = msgspec.json.encode(changes)[1:]
            return [memoryview(self.data)[: bytes(self.data).rindex(b"}")], b"," + additions]
        return [msgspec.json.encode({**self.fields, **changes})]


class LargeBody(Body):
    """One that was parsed elsewhere, and is never copied."""

    __slots__ = ()

    def __init__(self, data: memoryview, spans: Spans, identity: bytes) -> None:
        self.data = data
        self.identity = identity
        self.fields = {name: msgspec.Raw(data[span]) for name, span in spans.items()}

    def with_fields(self, changes: Mapping[str, Any]) -> list[Buffer]:
        if not changes:
            return [self.data]
        pieces: list[Buffer] = [msgspec.json.encode(changes)[:-1]]
        for name, value in self.fields.items():
            if name not in changes:
                pieces += b",%b:" % msgspec.json.encode(name), memoryview(value)
        return [*pieces, b"}"]


def too_many_fields() -> ApiError:
    return ApiError(400, f"The body has more than {MAX_FIELDS} fields.", "too_many_fields")
