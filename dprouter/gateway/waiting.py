"""Where a request waits for a lease. Routing sets the order; this adds the clock and bounds."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.fleet import Fleet
from dprouter.gateway.call import Call
from dprouter.gateway.errors import ApiError
from dprouter.routing.demand import Demand
from dprouter.routing.ledger import Lease
from dprouter.routing.pool import TICK, Pool
from dprouter.routing.queue import Ticket


@dataclass
class _Waiters:
    choosy: dict[asyncio.Event, Call] = field(default_factory=dict)  # not every replica will do
    others: dict[asyncio.Event, Call] = field(default_factory=dict)


class WaitingRoom:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[Pool[Endpoint], _Waiters] = {}

    async def acquire(self, call: Call, demand: Demand, arrived: float) -> Lease[Endpoint]:
        name, pool = call.model, call.pool
        if lease := pool.acquire(demand, self._loop.time()):
            return lease
        if not self._is_worth_waiting(call):
            raise self._unavailable(name)

        granted: list[Lease[Endpoint]] = []
        woken = asyncio.Event()

        def grant(lease: Lease[Endpoint]) -> None:
            granted.append(lease)
            woken.set()

        ticket = Ticket(demand, grant)
        pool.enqueue(ticket, arrived)
        try:
            pool.dispatch(self._loop.time())
            if not granted:
                if not demand.avoid:  # a request that was let in once is not turned away
                    self._check_bounds()
                await self._wait(call, woken)
        except BaseException:
            if granted:
                pool.release(granted[0], self._loop.time())
            raise
        finally:
            pool.queue.remove(ticket)
        if not granted:
            raise self._unavailable(name)
        return granted[0]

    async def _wait(self, call: Call, woken: asyncio.Event) -> None:
        if call.pool not in self._waiters:
            self._waiters[call.pool] = _Waiters()
            self._loop.call_later(TICK, self._tick, call.model, call.pool)
        waiters, timeout = self._waiters[call.pool], self._fleet.config.queue.timeout
        group = waiters.choosy if call.accepts or call.via else waiters.others
        group[woken] = call
        try:
            async with asyncio.timeout(timeout):
                await woken.wait()
        except TimeoutError:
            message = f"No replica of {call.model} had room within {timeout:g} s."
            raise ApiError(503, message, "queue_timeout", retry_after=5) from None
        finally:
            del group[woken]

    def _tick(self, name: str, pool: Pool[Endpoint]) -> None:
        waiters = self._waiters[pool]
        if not (waiters.choosy or waiters.others):
            del self._waiters[pool]
            return
        self._loop.call_later(TICK, self._tick, name, pool)
        pool.dispatch(self._loop.time())
        hopeless = [
            woken for woken, call in waiters.choosy.items() if not self._is_worth_waiting(call)
        ]
        if self._fleet.pools.get(name) is not pool or not self._fleet.expects_to_serve(name):
            hopeless = [*waiters.choosy, *waiters.others]
        for woken in hopeless:
            woken.set()

    def _is_worth_waiting(self, call: Call) -> bool:
        if call.via:  # its front has other boxes to try, so it waits only for room
            return any(b.ready and call.accepts_endpoint(b.target) for b in call.pool.backends)
        return self._fleet.expects_to_serve(call.model, call.accepts)

    def _check_bounds(self) -> None:
        bounds, queues = self._fleet.config.queue, [p.queue for p in self._fleet.pools.values()]
        count, size = sum(q.count for q in queues), sum(q.size for q in queues)
        if count > bounds.max_requests or size > bounds.max_bytes:
            message = f"The queue is full, with {count - 1} requests waiting."
            raise ApiError(429, message, "queue_full", retry_after=1)

    def _unavailable(self, name: str) -> ApiError:
        return ApiError(503, self._fleet.why_unavailable(name), "no_replica_ready", retry_after=5)
