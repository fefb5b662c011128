"""The model API."""

from __future__ import annotations

import re
import time
from typing import Any

import msgspec

from dprouter.fleet.controller import Fleet
from dprouter.gateway.access import Access, Caller
from dprouter.gateway.bodies.body import Body
from dprouter.gateway.bodies.intake import Intake
from dprouter.gateway.bodies.prompt import read_prompt
from dprouter.gateway.call import Call
from dprouter.gateway.errors import ApiError
from dprouter.gateway.http.request import Request
from dprouter.gateway.http.response import Response, json_response
from dprouter.gateway.names import Model, models_of, resolve
from dprouter.gateway.relay import Relay
from dprouter.gateway.routes import Api, Route
from dprouter.gateway.stored import Holder
from dprouter.gateway.tiers import came_via, describe
from dprouter.telemetry.trace import Trace

_PASSED_ON = {b"traceparent", b"tracestate", b"anthropic-version", b"anthropic-beta"}
_SESSION_HEADERS = (b"x-claude-code-session-id", b"thread-id", b"x-session-id")
_SAFE_QUERY = re.compile(r"[\w%=&.\[\]-]{1,1000}", re.ASCII)


class ModelApi:
    def __init__(self, fleet: Fleet, relay: Relay, access: Access, intake: Intake) -> None:
        self._fleet = fleet
        self._relay = relay
        self._access = access
        self._intake = intake
        self._created = int(time.time())

    async def call(self, request: Request, trace: Trace, route: Route) -> Response | None:
        caller = self._access.caller(request)
        trace.key = caller.tenant.name
        body, prompt = await self._intake.read(request, route)
        try:
            name, holder = body.get("model", str), None
            if route.api is Api.RESPONSES and (earlier := body.get("previous_response_id", str)):
                holder = self._holder_of(earlier, caller)
                name = name or (holder and holder.pool)
            model = resolve(self._fleet, caller, name)
            call = Call(trace, route, body, prompt, caller, model, self._fleet.pools[model.pool])
            if holder and holder.pool == model.pool:
                call.restrict(("holder", holder.replica), lambda spec: spec.id == holder.replica)
            return await self._forward(request, call)
        finally:
            self._intake.release(body)

    async def stored_response(
        self, request: Request, trace: Trace, response: str, action: str
    ) -> Response | None:
        caller = self._access.caller(request)
        holder = self._holder_of(response, caller)
        if holder is None or holder.pool not in self._fleet.pools:
            raise _no_such_response()
        query = request.query
        path = f"/v1/responses/{response}{action}{f'?{query}' * bool(_SAFE_QUERY.fullmatch(query))}"
        method = "GET" if request.method == "HEAD" else request.method
        route = Route(path, api=Api.RESPONSES, method=method, runs_model=False)
        body, model = Body(b"{}"), resolve(self._fleet, caller, holder.pool)
        call = Call(
            trace, route, body, read_prompt(body, ()), caller, model, self._fleet.pools[model.pool]
        )
        call.restrict(("holder", holder.replica), lambda spec: spec.id == holder.replica)
        return await self._forward(request, call)

    async def models(self, request: Request, trace: Trace) -> Response:
        models = models_of(self._fleet, self._access.caller(request))
        listed = [self._describe(name, model) for name, model in models.items()]
        if fronts := came_via(request):
            for entry, model in zip(listed, models.values(), strict=True):
                box = describe(self._fleet.pools[model.pool], fronts)
                entry["dprouter"] = msgspec.to_builtins(box)
        return json_response({"object": "list", "data": listed, "has_more": False})

    async def model(self, request: Request, trace: Trace, name: str) -> Response:
        model = resolve(self._fleet, self._access.caller(request), name)
        return json_response(self._describe(name, model))

    async def _forward(self, request: Request, call: Call) -> Response | None:
        call.trace.key, call.trace.model = call.caller.tenant.name, call.model
        call.via, call.session = came_via(request), _session_of(request)
        if adapter := call.adapter:
            replicas = self._fleet.replicas
            call.restrict(
                ("adapter", adapter),
                lambda spec: spec.id in replicas and adapter in replicas[spec.id].adapters,
            )
        for name in _PASSED_ON.intersection(request.headers):
            if (value := request.header(name)) and value.isascii() and value.isprintable():
                call.header_lines += f"{name.decode()}: {value}\r\n"
        return await self._relay.answer(request, call)

    def _holder_of(self, response: str, caller: Caller) -> Holder | None:
        holder = self._relay.stored.holder_of(response)
        if holder and holder.tenant != caller.tenant.name:
            raise _no_such_response()
        return holder

    def _describe(self, name: str, model: Model) -> dict[str, Any]:
        contexts = (b.capacity.context or 0 for b in self._fleet.pools[model.pool].backends)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "dprouter",
            "parent": model.pool if model.adapter else None,
            "max_model_len": max(contexts, default=0) or None,
            # Anthropic's clients ask at the same path, and know a model by these.
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
        }


def _session_of(request: Request) -> str:
    """Claude Code's subagents share its session id, but each has a context of its own."""
    name = next(filter(None, map(request.header, _SESSION_HEADERS)), "")
    return name and f"{name} {request.header(b'x-claude-code-agent-id')}"


def _no_such_response() -> ApiError:
    return ApiError(404, "No replica is known to hold that response.", "response_not_found")
