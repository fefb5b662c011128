"""One try at a call, on one replica, under one lease."""

from __future__ import annotations

import asyncio

from aiohttp import web

from dprouter.fleet.endpoint import Endpoint
from dprouter.gateway.call import Call
from dprouter.gateway.downstream import ClientStream
from dprouter.gateway.errors import ApiError, engine_error
from dprouter.gateway.events import EventFilter, Usage, usage_in
from dprouter.gateway.pacer import Pacer
from dprouter.gateway.upstream import Connection, Upstreams
from dprouter.routing.ledger import Lease

# How long a stream's headers wait for content. Longer, and proxies start to give up on us.
COMMIT_AFTER = 15.0


class Attempt:
    """Tokens pass in the connection's callbacks; `run` wakes only to commit, drain or end."""

    _connection: Connection

    def __init__(
        self, call: Call, lease: Lease[Endpoint], client: ClientStream, pacer: Pacer
    ) -> None:
        self._call = call
        self._lease = lease
        self._endpoint = lease.backend.target
        self._client = client
        self._pacer = pacer
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._status = 0
        self._reply_headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._whole: bool | None = None  # None until the reply ends
        self._commit_timer: asyncio.TimerHandle | None = None
        self._client_behind = False
        self.events: EventFilter | None = None
        self.usage: Usage | None = None
        self.headers = {"x-request-id": call.id, "x-dprouter-replica": lease.backend.id}

    async def run(self, upstreams: Upstreams) -> web.Response | None:
        """Return the reply, or None once it has been streamed. Raise `ApiError` if it fails."""
        address = self._endpoint.address
        if idle := upstreams.reuse(address, self._loop.time()):
            await self._exchange(idle)
        if not self._status:  # there was no idle connection, or the engine had just closed it
            try:
                fresh = await upstreams.connect(address)
            except OSError as error:
                raise self._broken(f"can't be reached ({error or 'timed out'})") from error
            await self._exchange(fresh)
        return await self._outcome()

    async def _exchange(self, connection: Connection) -> None:
        self._connection = connection
        self._whole = None
        try:
            connection.send(*self._call.encode_for(self._endpoint), self)
            while self._whole is None:
                await self._wake.wait()
                self._wake.clear()
                if self._client_behind:
                    await self._catch_up()
        finally:
            connection.cancel(self)
            if self._commit_timer:
                self._commit_timer.cancel()

    async def _catch_up(self) -> None:
        if self._client.response is None:
            await self._client.commit(self.headers)
        await self._client.drain()
        self._client_behind = False
        self._resume()

    async def _outcome(self) -> web.Response | None:
        if self.events is not None:
            if not self.events.complete:
                raise self.events.error or self._broken("stopped before the end of its answer")
            if self._client.response is None:
                await self._client.commit(self.headers)
            self.usage = self.events.usage
            return None
        if not self._whole:
            raise self._broken("closed the connection before it had answered")

        body = b"".join(self._body)
        if self._status >= 400:
            raise engine_error(body, self._status)
        if self._status >= 300 or self._client.response is not None:
            raise self._broken(f"gave an unexpected reply, with status {self._status}")
        self.usage = usage_in(body)
        content_type = self._reply_headers.get(b"content-type", b"application/json")
        return web.Response(
            status=self._status,
            body=self._endpoint.rename(body),
            headers={"Content-Type": content_type.decode("latin-1"), **self.headers},
        )

    def _broken(self, how: str) -> ApiError:
        return ApiError(502, f"Replica {self._lease.backend.id} {how}.", "engine_failed")

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status
        self._reply_headers = headers
        if status == 200 and headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            self.events = EventFilter(choices=self._call.choices, keep_usage=self._call.wants_usage)
            self._commit_timer = self._loop.call_later(COMMIT_AFTER, self._wait_for_client)

    def on_data(self, data: bytes) -> None:
        if self.events is None:
            self._body.append(data)
        elif events := self.events.feed(data):
            lease, now = self._lease, self._loop.time()
            if not lease.generated:
                lease.first_token(now)
                self._call.pool.dispatch(now)
            lease.progress(events.count(b"\n\n"), now)
            if not self._client.write(self._endpoint.rename(events)):
                self._wait_for_client()
            elif self._pacer.should_pause():
                self._connection.pause()
                self._pacer.resume_soon(self._resume)

    def on_end(self, *, whole: bool) -> None:
        self._whole = whole
        self._wake.set()

    def _wait_for_client(self) -> None:
        if self._client.response is not None:
            self._connection.pause()
        self._client_behind = True
        self._wake.set()

    def _resume(self) -> None:
        if self._whole is None and not self._client_behind:
            self._connection.resume()
