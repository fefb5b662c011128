"""Undoes a body's Content-Encoding in small steps, so that the caller can stop or pause."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from dprouter.gateway.errors import ApiError

_STEP = 256 * 2**10
_GZIP = 16 + zlib.MAX_WBITS


class Inflater:
    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            message = "The body's Content-Encoding must be gzip or deflate, or none."
            error = ApiError(415, message, "unsupported_encoding")
            error.headers["Accept-Encoding"] = "gzip, deflate"
            raise error
        self._encoding = encoding
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == _STEP:  # after a full step, zlib may hold more
            if self._stream is None or self._stream.eof:  # gzip may have several members
                if not data:
                    return
                self._stream = zlib.decompressobj(self._format(data[0]))
            try:
                piece = self._stream.decompress(data, _STEP)
            except zlib.error:
                raise self._corrupt() from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            yield piece

    def finish(self) -> None:
        if self._stream is None or not self._stream.eof:
            raise self._corrupt()

    def _format(self, first_byte: int) -> int:
        if self._encoding != "deflate":
            return _GZIP
        has_header = first_byte & 0x0F == zlib.DEFLATED  # some clients leave it off
        return zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS

    def _corrupt(self) -> ApiError:
        return ApiError(400, f"The body is not valid {self._encoding}.", "invalid_encoding")
