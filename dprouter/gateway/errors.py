"""Errors in the shape of the API that was called, whether the gateway's own or an engine's."""

from __future__ import annotations

from typing import Any

import msgspec

from dprouter.gateway.http.response import Response
from dprouter.gateway.routes import Api

_MAX_PLAIN_TEXT = 2000
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, *, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code  # ours: `fields` may hold an engine's
        self.closes_connection = False
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        self.fields: dict[str, Any] = {
            "message": message.encode(errors="replace").decode(),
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

    def body(self, api: Api = Api.OPENAI) -> bytes:
        if api is not Api.ANTHROPIC:
            return msgspec.json.encode({"error": self.fields})
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": self.message}
        error |= {"code": self.code} if self.code else {}  # a front tells refusals by it
        return msgspec.json.encode({"type": "error", "error": error})

    def response(self, api: Api = Api.OPENAI) -> Response:
        return Response(self.body(api), self.status, headers=dict(self.headers))

    def event(self, api: Api) -> bytes:
        if api is Api.OPENAI:
            return b"data: %b\n\n" % self.body()
        if api is Api.ANTHROPIC:
            return b"event: error\ndata: %b\n\n" % self.body(api)
        # OpenAI documents the flat fields, but its client raises only on `error`.
        event = self.fields | {"type": "error", "error": self.fields}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)


class Disconnected(ApiError):
    """The connection to the engine broke, which is not the same as its answering with an error."""


class OutOfDescriptors(ApiError):
    def __init__(self) -> None:
        message = (
            "The gateway is out of file descriptors. Its hard limit (`ulimit -Hn`) is too low."
        )
        super().__init__(503, message, "overloaded", retry_after=1)
        self.closes_connection = True

    @property
    def is_engine_fault(self) -> bool:
        return False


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
