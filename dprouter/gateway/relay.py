"""Sees a call through: one attempt after another, until the client has an answer or an error."""

from __future__ import annotations

import asyncio

from aiohttp import web

from dprouter.fleet.fleet import Fleet
from dprouter.fleet.inquest import Suspect
from dprouter.gateway.attempt import Attempt
from dprouter.gateway.call import Call
from dprouter.gateway.downstream import ClientStream
from dprouter.gateway.errors import ApiError
from dprouter.gateway.events import DONE
from dprouter.gateway.pacer import Pacer
from dprouter.gateway.upstream import Upstreams
from dprouter.telemetry.metrics import Metrics

_CLIENT_LEFT = 499


class Relay:
    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._upstreams = Upstreams()
        self._pacer = Pacer()
        self._open_calls: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self.admitting = True

    async def answer(self, request: web.Request, call: Call) -> web.StreamResponse:
        if not self.admitting:
            raise _shutting_down()
        client = ClientStream(request)
        try:
            response = await self._until_cut_off(call, client)
        except ApiError as error:
            if client.response is None:
                error.headers["x-request-id"] = call.id
                raise
            return await client.finish(error.event())
        return await client.finish(DONE) if response is None else response

    async def drain(self) -> None:
        """Stop admitting, and wait for the open calls to end."""
        self.admitting = False
        await self._idle.wait()

    async def close(self) -> None:
        """End the open calls now, each with an error that says why."""
        self.admitting = False
        for deadline in self._open_calls:
            deadline.reschedule(0)
        await self._idle.wait()
        self._upstreams.close()

    async def _until_cut_off(self, call: Call, client: ClientStream) -> web.Response | None:
        deadline = asyncio.timeout(None)
        self._open_calls.add(deadline)
        self._idle.clear()
        try:
            async with deadline:
                return await self._attempt_in_turn(call, client)
        except TimeoutError:
            raise _shutting_down() from None
        finally:
            self._open_calls.remove(deadline)
            if not self._open_calls:
                self._idle.set()

    async def _attempt_in_turn(self, call: Call, client: ClientStream) -> web.Response | None:
        clock = asyncio.get_running_loop().time
        pool, demand = self._fleet.pools[call.model], call.demand()
        tried: list[str] = []
        failure = None
        while len(tried) < 2 and (lease := pool.acquire(demand, avoid=tried)):
            attempt = Attempt(call, lease, client, self._pacer)
            began, status = clock(), _CLIENT_LEFT
            try:
                response = await attempt.run(self._upstreams)
                status = 200
                return response
            except ApiError as error:
                status, failure = error.status, error
                error.headers |= attempt.headers
                if not error.is_engine_fault:
                    raise
                inquest = lease.backend.target.inquest
                if attempt.events and attempt.events.started:
                    inquest.report()
                    raise
                inquest.report(Suspect(call.id, demand.prompt_tokens))
                lease.release(answered=False)
                await inquest.verdict()
                if inquest.culprit == call.id:
                    message = "This request ran the engine out of memory. Send a shorter prompt."
                    raise ApiError(400, message, "request_kills_engine") from None
                tried.append(lease.backend.id)
            finally:
                lease.release(answered=status == 200)
                self._metrics.count(call.model, lease.backend.id, status, clock() - began)
        raise failure or ApiError(
            503, self._fleet.why_unavailable(call.model), "no_replica_ready", retry_after=5
        )


def _shutting_down() -> ApiError:
    return ApiError(503, "The gateway is shutting down.", "shutting_down", retry_after=5)
