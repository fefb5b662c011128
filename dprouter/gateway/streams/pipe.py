"""Carries one attempt's events to the client, in the callbacks of the engine's connection."""

from __future__ import annotations

import re
from collections.abc import Callable

from dprouter.engine.endpoint import Endpoint
from dprouter.gateway.streams.downstream import ClientStream
from dprouter.gateway.streams.events import EventFilter
from dprouter.gateway.streams.lane import FastLane, around_text
from dprouter.gateway.streams.pacer import Pacer
from dprouter.gateway.streams.sent import Sent
from dprouter.gateway.streams.splice import Splice
from dprouter.routing.ledger import Lease
from dprouter.upstream import Connection

_KEEP_ALIVE = re.compile(rb"\n\n(?::[^\n]*(?=\n\n)|event: ping\n)")
_LANE_REST = 32  # tokens, after a lane that carried none: some streams' events all differ


class Pipe:
    def __init__(
        self,
        engine: Connection,
        events: EventFilter,
        splice: Splice | None,
        client: ClientStream,
        sent: Sent,
        lease: Lease[Endpoint],
        pacer: Pacer,
        on_first_token: Callable[[float], None],
    ) -> None:
        self._engine = engine
        self._events = events
        self._splice = splice
        self._client = client
        self._sent = sent
        self._lease = lease
        self._endpoint = lease.backend.target
        self._pacer = pacer
        self._on_first_token = on_first_token
        self._clock = engine.loop.time
        self._lane: FastLane | None = None
        self._next_lane_at = 0
        self._is_open = True
        client.connection.on_pace_change = self._keep_pace

    def feed(self, data: bytes) -> None:
        now = self._clock()
        if not (self._lane and self._lane.carry(data, now)):
            self._close_lane()
            if not (events := self._events.feed(data)):
                return
            self._pass_on(events, now)
            self._open_lane(events)

        if self._client.connection.is_behind:
            self._engine.pause()
        elif self._pacer.should_pause(now):
            self._engine.pause()
            self._pacer.resume_later(self._keep_pace, now)
        elif self._lane and self._engine.is_between_events and self._client.is_chunked:
            self._engine.shortcut = self._lane.carry_chunk

    def close(self) -> None:
        self._is_open = False
        self._client.connection.on_pace_change = None
        self._close_lane()

    def _pass_on(self, events: bytes, now: float) -> None:
        shown = self._endpoint.rename(events)
        if self._splice:
            shown = self._splice.feed(shown)
        if shown:
            self._client.write(shown)
            self._sent.add(shown)
        # An engine's keep-alives come from its web server, which outlives a hung core.
        if tokens := events.count(b"\n\n") - len(_KEEP_ALIVE.findall(b"\n\n" + events)):
            if not self._lease.generated:
                self._on_first_token(now)
            self._lease.progress(tokens, now)

    def _open_lane(self, events: bytes) -> None:
        if self._splice or self._endpoint.renames or self._lease.generated < self._next_lane_at:
            return
        if self._events.is_at_rest and (around := around_text(events)):
            self._lane = FastLane(around, self._client, self._lease, self._clock)

    def _close_lane(self) -> None:
        lane, self._lane = self._lane, None
        if lane:
            lane.close(self._sent)
            self._next_lane_at = 0 if lane.tokens else self._lease.generated + _LANE_REST

    def _keep_pace(self) -> None:
        """Read from the engine only as fast as the client reads from us."""
        if not self._is_open:
            return  # the connection may be another call's by now
        if self._client.connection.is_behind:
            self._engine.pause()
        else:
            self._engine.resume()
