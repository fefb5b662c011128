"""Where every request comes in: finds its handler, and gives any error its API's shape."""

from __future__ import annotations

import asyncio
import logging
import random
import re
from collections.abc import Awaitable, Callable

from dprouter.gateway import cors
from dprouter.gateway.admin import AdminApi
from dprouter.gateway.api import ModelApi
from dprouter.gateway.errors import ApiError
from dprouter.gateway.http.request import Request
from dprouter.gateway.http.response import Response
from dprouter.gateway.routes import ROUTES, Api, extra_route
from dprouter.telemetry.meters import Meters
from dprouter.telemetry.trace import Trace

log = logging.getLogger("dprouter")

# Takes the request, its trace, and what the path's pattern captured.
Handler = Callable[..., Awaitable[Response | None]]


class Front:
    def __init__(self, meters: Meters, api: ModelApi, admin: AdminApi) -> None:
        self._meters = meters
        self._fleet = meters.fleet
        self._clock = asyncio.get_running_loop().time
        self._api = api
        table: list[tuple[str, str, Handler]] = [
            ("GET", "/()", admin.page),
            ("GET", r"/page/([\w-]+\.\w+)", admin.page),
            ("GET", "/health", admin.health),
            ("GET", "/livez", admin.livez),
            ("GET", "/metrics", admin.scrape),
            ("GET", "/metrics/engines", admin.scrape_engines),
            ("GET", "/v1/models", api.models),
            ("GET", "/v1/models/(.+)", api.model),
            ("GET", r"/v1/responses/([\w-]+)(|/input_items)", api.stored_response),
            ("POST", r"/v1/responses/([\w-]+)(/cancel)", api.stored_response),
            ("DELETE", r"/v1/responses/([\w-]+)()", api.stored_response),
            ("GET", "/admin/status", admin.status),
            ("GET", "/admin/replicas/([^/]+)/log", admin.log),
            ("POST", "/admin/reload", admin.reload),
            ("POST", "/admin/reload/dry-run", admin.dry_run),
            ("POST", "/admin/replicas/([^/]+)/(drain|restart)", admin.order),
        ]
        self._table = [(verb, re.compile(path, re.ASCII), to) for verb, path, to in table]

    async def handle(self, request: Request) -> Response | None:
        trace = Trace(f"req_{random.getrandbits(96):024x}", self._clock())
        route = ROUTES.get(path := request.path)
        if route is None:
            route = ROUTES.get(path := re.sub("/+", "/", path).removesuffix("/") or "/")
        if route is None and path in self._fleet.config.extra_routes:
            route = extra_route(path)
        try:
            if route and request.method == "POST":
                trace.route = route.path
                response = await self._api.call(request, trace, route)
            elif request.method == "OPTIONS":
                response = cors.preflight(request, self._fleet.config.cors_origins)
            else:
                response = await self._look_up(request, trace, path, is_post_route=bool(route))
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("%s: a bug in dprouter", trace.id)
                error = ApiError(500, "dprouter failed. Its log has the details.")
            trace.status, trace.refusal = error.status, error.code
            request.keeps_alive &= not error.closes_connection
            clients_api = Api.ANTHROPIC if b"anthropic-version" in request.headers else Api.OPENAI
            response = error.response(route.api if route else clients_api)
        finally:
            if trace.route or trace.model:
                trace.seconds = self._clock() - trace.began
                self._meters.finish(trace)
        if response:
            response.headers["x-request-id"] = trace.id
            if origins := self._fleet.config.cors_origins:
                response.headers.update(cors.headers(request, origins))
        return response

    async def _look_up(
        self, request: Request, trace: Trace, path: str, *, is_post_route: bool
    ) -> Response | None:
        method = "GET" if request.method == "HEAD" else request.method
        allowed = ["POST"] if is_post_route else []
        for verb, pattern, handler in self._table:
            if match := pattern.fullmatch(path):
                if verb == method:
                    return await handler(request, trace, *match.groups())
                allowed.append(verb)
        if allowed:
            error = ApiError(405, f"This route takes {' or '.join(allowed)}.", "method_not_allowed")
            error.headers["Allow"] = ", ".join(allowed)
            raise error
        hint = "To forward another of an engine's routes, list it in `extra_routes`."
        if f"/v1{path}" in (*ROUTES, "/v1/models") or path.startswith("/v1/v1/"):
            hint = "The base URL should end in /v1 for OpenAI's clients, and not for Anthropic's."
        raise ApiError(404, f"There is no route {path[:200]!r}. {hint}", "route_not_found")
