"""The calls that are open: letting them in, writing their endings, and cutting them off."""

from __future__ import annotations

import asyncio
from typing import Any

from dprouter.fleet.controller import Fleet
from dprouter.gateway.call import Call
from dprouter.gateway.errors import ApiError
from dprouter.gateway.exchange import Exchange, Services
from dprouter.gateway.http.request import Request
from dprouter.gateway.http.response import Response
from dprouter.gateway.routes import Api
from dprouter.gateway.streams.downstream import ClientStream
from dprouter.gateway.streams.events import DONE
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

    async def answer(self, request: Request, call: Call) -> Response | None:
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
            if not client.is_committed:
                raise
            call.trace.status, call.trace.refusal = error.status, error.code
            client.finish(error.event(call.route.api))
            return None
        except Exception:
            if client.is_committed:  # or the 500 would land in the middle of the stream
                client.connection.transport.abort()
            raise
        call.trace.status = 200
        if response is None:
            client.finish(DONE if call.route.api is Api.OPENAI else b"")
        return response

    async def keep_streams_alive(self) -> None:
        while True:
            await asyncio.sleep(1)
            for client in self._streams:
                client.pass_a_second()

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
