"""The calls that are open: letting them in, writing their endings, and cutting them off."""

from __future__ import annotations

import asyncio
from typing import Any

from aiohttp import web

from dprouter.fleet.fleet import Fleet
from dprouter.gateway.call import Call
from dprouter.gateway.downstream import ClientStream
from dprouter.gateway.errors import ApiError
from dprouter.gateway.events import DONE
from dprouter.gateway.exchange import Exchange, Services
from dprouter.gateway.routes import Api
from dprouter.gateway.waiting import WaitingRoom
from dprouter.telemetry.meters import Meters


class Relay:
    def __init__(self, fleet: Fleet, meters: Meters) -> None:
        self._services = Services(fleet, meters, WaitingRoom(fleet))
        self._open_calls: set[asyncio.Task[Any]] = set()
        self._streams: set[ClientStream] = set()
        self._is_closing = False
        self.stored = self._services.stored
        self.admitting = True

    async def answer(self, request: web.BaseRequest, call: Call) -> web.StreamResponse:
        if not self.admitting:
            raise _shutting_down()
        client = ClientStream(request, call.id, self._services.fleet.config.cors_origins)
        task = asyncio.current_task()
        assert task is not None
        self._open_calls.add(task)
        if call.stream:
            self._streams.add(client)
        try:
            try:
                response = await Exchange(call, client, self._services).run()
            except asyncio.CancelledError:
                if not self._is_closing or task.uncancel():  # else the cancelling was ours alone
                    raise
                raise _shutting_down() from None
            finally:
                self._open_calls.remove(task)
                self._streams.discard(client)
        except ApiError as error:
            if client.response is None:
                raise
            call.trace.status, call.trace.refusal = error.status, error.code
            return await client.finish(error.event(call.route.api))
        call.trace.status = 200
        if response is None:
            return await client.finish(DONE if call.route.api is Api.OPENAI else b"")
        return response

    async def keep_streams_alive(self) -> None:
        while True:
            await asyncio.sleep(1)
            for client in list(self._streams):
                if client in self._streams:
                    await client.pass_a_second()

    async def drain(self) -> None:
        """Stop admitting, and wait for the open calls to end."""
        self.admitting = False
        while self._open_calls:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        """End the open calls now, each with an error that says why."""
        self._is_closing = True
        for task in self._open_calls:
            task.cancel()
        await self.drain()
        self._services.upstreams.close()


def _shutting_down() -> ApiError:
    return ApiError(503, "The gateway is shutting down.", "shutting_down", retry_after=5)
