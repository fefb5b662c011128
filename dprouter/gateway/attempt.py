"""One try at a call, on one replica, under one lease."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping
from typing import Any

from dprouter.engine.endpoint import Endpoint
from dprouter.engine.probes import is_out_of_descriptors
from dprouter.gateway.bodies.body import Buffer
from dprouter.gateway.call import Call
from dprouter.gateway.errors import ApiError, Disconnected, OutOfDescriptors, engine_error
from dprouter.gateway.http.response import Response
from dprouter.gateway.routes import Api
from dprouter.gateway.streams.downstream import ClientStream
from dprouter.gateway.streams.events import EventFilter
from dprouter.gateway.streams.pacer import Pacer
from dprouter.gateway.streams.pipe import Pipe
from dprouter.gateway.streams.sent import Sent
from dprouter.gateway.streams.shapes import Usage, summary_of
from dprouter.gateway.streams.splice import Splice
from dprouter.routing.ledger import Lease
from dprouter.upstream import Connection, Upstreams


class Attempt:
    """Tokens pass in the connection's callbacks; `run` wakes only when the reply ends."""

    _connection: Connection

    def __init__(
        self, call: Call, lease: Lease[Endpoint], client: ClientStream, sent: Sent, pacer: Pacer
    ) -> None:
        self._call = call
        self._lease = lease
        self._endpoint = lease.backend.target
        self._client = client
        self._sent = sent
        self._pacer = pacer
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] | None = None
        self._status = 0
        self._reply_headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._events: EventFilter | None = None
        self._pipe: Pipe | None = None
        self._splice: Splice | None = None
        self._whole: bool | None = None  # None until the reply ends
        self._revoked = False
        self.was_delivered = False
        self.came_after_trouble = self._endpoint.postmortem.is_in_doubt
        self.usage: Usage | None = None
        self.on_response_id: Callable[[str], None] | None = None
        self.on_answer: Callable[[Endpoint], None] | None = None  # at its first token
        self.headers = {"x-request-id": call.id, "x-dprouter-replica": lease.backend.id}
        lease.on_revoke = self._revoke

    @property
    def lost_its_usage(self) -> bool:
        """Whether the answer ended, but the engine's stream didn't get as far as its counts."""
        ran_to_its_end = self._whole and self._events is not None and self._events.error is None
        return self.usage is None and not ran_to_its_end and self._call.route.is_completion

    async def run(
        self, upstreams: Upstreams, changes: Mapping[str, Any] = {}, splice: Splice | None = None
    ) -> Response | None:
        """Return the reply, or None once it has been streamed. Raise `ApiError` if it fails."""
        self._splice = splice
        request = self._call.encode_for(self._endpoint, changes)
        if not self._revoked and (
            idle := upstreams.reuse(self._endpoint.address, self._loop.time())
        ):
            await self._exchange(idle, request)
        # There was no idle connection, or the engine had just closed it.
        if not self._status and not self._revoked:
            await self._exchange(await self._connect(upstreams), request)
        return self._outcome()

    async def _connect(self, upstreams: Upstreams) -> Connection:
        try:
            return await upstreams.connect(self._endpoint.address)
        except OSError as error:
            if is_out_of_descriptors(error):
                raise OutOfDescriptors from error
            raise self._disconnected(f"can't be reached ({error or 'timed out'})") from error

    async def _exchange(self, connection: Connection, request: list[Buffer]) -> None:
        self._connection = connection
        self._whole = False if self._revoked else None
        try:
            connection.send(request, self)
            self.was_delivered = True
            if self._whole is None:
                self._ended = self._loop.create_future()
                await self._ended
        finally:
            self._hang_up()

    def _outcome(self) -> Response | None:
        if (events := self._events) is not None:
            # Of a route that the config added we know nothing, so a clean end has to do.
            route = self._call.route
            is_unknown = route.api is Api.OPENAI and not route.is_completion
            if self._whole and is_unknown and (held := events.accept_end()):
                self._client.write(held)
            if not (events.complete or (self._splice and self._splice.stopped)):
                cut = self._disconnected("stopped before the end of its answer")
                raise self._blamed(events.error) if events.error else cut
            self.usage = events.usage
            return None
        if not self._whole:
            raise self._disconnected("closed the connection before it had answered")

        body = b"".join(self._body)
        if self._status >= 400:
            raise self._blamed(engine_error(body, self._status))
        if self._status >= 300 or self._client.is_committed:
            raise ApiError(502, f"The engine gave an unexpected reply, with status {self._status}.")
        reply = summary_of(body)
        self.usage = reply.usage
        if reply.id and self.on_response_id:
            self.on_response_id(reply.id)
        content_type = self._reply_headers.get(b"content-type", b"application/json")
        body = self._endpoint.rename(body)
        return Response(body, self._status, content_type.decode("latin-1"), self.headers)

    def _blamed(self, error: ApiError) -> ApiError:
        """Some engines answer a client's mistake with a 500."""
        pattern = self._endpoint.wire.client_errors
        is_clients = pattern and error.is_engine_fault and re.search(pattern, error.message)
        return ApiError(400, error.message) if is_clients else error

    def _disconnected(self, how: str) -> ApiError:
        return Disconnected(502, f"Replica {self._lease.backend.id} {how}.", "engine_failed")

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status
        self._reply_headers = headers
        if status == 200 and headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            call, client = self._call, self._client
            client.headers = self.headers
            self._events = EventFilter(choices=call.choices, keep_usage=call.wants_usage)
            self._pipe = Pipe(
                self._connection,
                self._events,
                self._splice,
                client,
                self._sent,
                self._lease,
                self._pacer,
                self._on_first_token,
            )

    def on_data(self, data: bytes) -> None:
        if self._pipe is None:
            self._body.append(data)
            return
        self._pipe.feed(data)
        if self._splice and self._splice.stopped:
            self._hang_up()

    def on_end(self, *, whole: bool) -> None:
        self._whole = whole
        pipe, self._pipe = self._pipe, None
        if pipe:
            pipe.close()
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def _on_first_token(self, now: float) -> None:
        self._lease.first_token(now)
        self._call.pool.dispatch(now)
        if self.on_answer:
            self.on_answer(self._endpoint)
        if (trace := self._call.trace).first_token_seconds is None:
            trace.first_token_seconds = now - trace.began
        if self.on_response_id and self._events and self._events.response_id:
            self.on_response_id(self._events.response_id)

    def _revoke(self) -> None:
        """Leave a replica that is being taken out, once what it has sent has been read."""
        self._revoked = True
        if self.was_delivered and self._whole is None:
            if self._client.connection.is_behind:
                self._loop.call_later(1, self._revoke)
            else:
                self._hang_up()

    def _hang_up(self) -> None:
        self._connection.cancel(self)
        if self._whole is None:
            self.on_end(whole=False)
