"""The model API's routes."""

from __future__ import annotations

import functools
import random
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from dprouter.fleet.fleet import Fleet
from dprouter.gateway.access import Access
from dprouter.gateway.body import Body
from dprouter.gateway.call import ROUTES, Call, Route
from dprouter.gateway.errors import ApiError
from dprouter.gateway.relay import Relay

MAX_BODY = 128 * 2**20


class ModelApi:
    def __init__(self, fleet: Fleet, relay: Relay, access: Access) -> None:
        self._access = access
        self._fleet = fleet
        self._relay = relay
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        calls = [web.post(route.path, functools.partial(self._call, route)) for route in ROUTES]
        return [*calls, web.get("/v1/models", self._models)]

    async def _call(self, route: Route, request: web.Request) -> web.StreamResponse:
        caller = self._access.caller(request)
        body = Body(await request.read())
        name = self._pool_name(body)
        call = Call(_new_request_id(), route, body, caller, name, self._fleet.pools[name])
        return await self._relay.answer(request, call)

    async def _models(self, request: web.Request) -> web.Response:
        self._access.caller(request)
        models = [
            {"id": name, "object": "model", "created": self._created, "owned_by": "dprouter"}
            for name in self._fleet.pools
        ]
        return web.json_response({"object": "list", "data": models})

    def _pool_name(self, body: Body) -> str:
        pools, name = self._fleet.pools, body.get("model", str)
        if name is not None and name in pools:
            return name
        if not name and len(pools) == 1:
            return next(iter(pools))
        known = f"The models here are: {', '.join(pools)}."
        if not name:
            raise ApiError(400, f"The request names no model. {known}", "model_required")
        raise ApiError(404, f"There is no model {name[:200]!r}. {known}", "model_not_found")


def _new_request_id() -> str:
    return f"req_{random.getrandbits(96):024x}"


@web.middleware
async def in_openai_shape(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Give every reply a request id, and every error the body that OpenAI's clients read."""
    try:
        response = await handler(request)
    except ApiError as error:
        response = error.response()
    except web.HTTPException as error:
        response = ApiError(error.status, _describe(error, request)).response()
    except web.RequestPayloadError as error:
        response = ApiError(400, f"The body can't be read: {error}").response()
    if not response.prepared and "x-request-id" not in response.headers:
        response.headers["x-request-id"] = _new_request_id()
    return response


def _describe(error: web.HTTPException, request: web.Request) -> str:
    if error.status == 404 and not request.path.startswith("/v1/"):
        return f"There is no route {request.path[:200]}. The base URL must end in /v1."
    if error.status == 413:
        return f"The body is over the limit of {MAX_BODY >> 20} MiB."
    return f"{error.reason}: {request.method} {request.path[:200]}"
