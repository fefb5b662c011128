"""Lets pages from the listed origins call the gateway."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dprouter.gateway.http.request import Request
from dprouter.gateway.http.response import Response

_HEADER_NAMES = re.compile(r"[A-Za-z0-9, -]{1,2000}")


def headers(request: Request, origins: Sequence[str]) -> dict[str, str]:
    allowed = (origin for origin in origins if origin in ("*", request.header(b"origin")))
    if (origin := next(allowed, None)) is None:
        return {"Vary": "Origin"}
    return {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": "x-request-id, x-dprouter-replica, retry-after",
    }


def preflight(request: Request, origins: Sequence[str]) -> Response:
    if "Access-Control-Allow-Origin" not in headers(request, origins):
        return Response(b"This origin is not in `cors_origins`.", 403, "text/plain")
    # SDKs send headers of their own, so any list of plain names is granted.
    asked = request.header(b"access-control-request-headers")
    granted = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if _HEADER_NAMES.fullmatch(asked) else "*",
        "Access-Control-Max-Age": "600",
    }
    return Response(status=204, headers=granted)
