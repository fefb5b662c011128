"""Errors in OpenAI's shape, whether the gateway's own or an engine's."""

from __future__ import annotations

from typing import Any

import msgspec
from aiohttp import web

_MAX_PLAIN_TEXT = 2000


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, *, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        self.fields: dict[str, Any] = {
            "message": message,
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": None,
            "code": code,
        }

    @property
    def message(self) -> str:
        return str(self.fields["message"])

    @property
    def is_engine_fault(self) -> bool:
        """Whether another replica might do better. 501 means that none offers the route."""
        return self.status >= 500 and self.status != 501

    def body(self) -> bytes:
        return msgspec.json.encode({"error": self.fields})

    def response(self) -> web.Response:
        return web.Response(
            status=self.status,
            body=self.body(),
            content_type="application/json",
            headers=self.headers,
        )

    def event(self) -> bytes:
        return b"data: %b\n\n" % self.body()


class Disconnected(ApiError):
    """The connection to the engine broke, which is not the same as its answering with an error."""


class OutOfDescriptors(ApiError):
    def __init__(self) -> None:
        message = (
            "The gateway is out of file descriptors. Its hard limit (`ulimit -Hn`) is too low."
        )
        super().__init__(503, message, "overloaded", retry_after=1)

    @property
    def is_engine_fault(self) -> bool:
        return False

    def response(self) -> web.Response:
        response = super().response()
        response.force_close()
        return response


def engine_error(body: bytes, status: int | None = None) -> ApiError:
    """Read an engine's error reply or, with no `status`, its error event."""
    try:
        detail = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        detail = body[:_MAX_PLAIN_TEXT].decode(errors="replace").strip()
    if isinstance(detail, dict):
        detail = detail.get("error") or detail.get("detail") or detail

    if isinstance(detail, dict) and isinstance(detail.get("message"), str):
        code = detail.get("code")
        stated = code if isinstance(code, int) and 400 <= code < 600 else 502
        error = ApiError(status or stated, detail["message"])
        error.fields.update(detail)
        return error
    if not isinstance(detail, str):
        detail = msgspec.json.encode(detail).decode()
    return ApiError(status or 502, detail or f"The engine answered {status} with no explanation.")
