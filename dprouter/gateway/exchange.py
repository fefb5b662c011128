"""Sees one call through: an attempt after another, until the client has an answer or an error."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from aiohttp import web

from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.inquest import Suspect
from dprouter.gateway.attempt import Attempt
from dprouter.gateway.call import Call
from dprouter.gateway.downstream import ClientStream
from dprouter.gateway.errors import ApiError
from dprouter.gateway.pacer import Pacer
from dprouter.gateway.upstream import Upstreams
from dprouter.gateway.waiting import WaitingRoom
from dprouter.routing.ledger import Backend, Lease
from dprouter.telemetry.metrics import Metrics

_CLIENT_LEFT = 499


@dataclass
class Services:
    """What all exchanges share."""

    waiting: WaitingRoom
    metrics: Metrics
    upstreams: Upstreams = field(default_factory=Upstreams)
    pacer: Pacer = field(default_factory=Pacer)


class Exchange:
    def __init__(self, call: Call, client: ClientStream, services: Services) -> None:
        self._call = call
        self._client = client
        self._services = services
        self._clock = asyncio.get_running_loop().time

    async def run(self) -> web.Response | None:
        """Return the reply, or None once it has been streamed."""
        call, arrived = self._call, self._clock()
        demand = call.demand()
        failed_on: list[Backend[Endpoint]] = []
        demand.avoid = failed_on
        while True:
            lease = await self._services.waiting.acquire(call.model, call.pool, demand, arrived)
            attempt = Attempt(call, lease, self._client, self._services.pacer)
            try:
                return await self._make(attempt, lease)
            except ApiError as error:
                error.headers |= attempt.headers
                if not error.is_engine_fault:
                    raise
                inquest = lease.backend.target.inquest
                if attempt.events and attempt.events.started:
                    inquest.report()
                    raise
                inquest.report(Suspect(call.id, demand.prompt_tokens))
                await inquest.verdict()
                if inquest.culprit == call.id:
                    message = "This request ran the engine out of memory. Send a shorter prompt."
                    raise ApiError(400, message, "request_kills_engine") from None
                failed_on.append(lease.backend)
                if len(failed_on) > 1:
                    raise

    async def _make(self, attempt: Attempt, lease: Lease[Endpoint]) -> web.Response | None:
        call, began = self._call, self._clock()
        status, answer_tokens = _CLIENT_LEFT, None
        try:
            response = await attempt.run(self._services.upstreams)
            status, usage = 200, attempt.usage
            answer_tokens = (usage and usage.completion_tokens) or lease.generated
            if usage:
                call.pool.estimator.learn(call.prompt.measure, usage.prompt_tokens)
            return response
        except ApiError as error:
            status = error.status
            raise
        finally:
            now = self._clock()
            call.pool.release(lease, now, answer_tokens)
            self._services.metrics.count(call.model, lease.backend.id, status, now - began)
