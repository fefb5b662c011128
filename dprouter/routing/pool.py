"""The backends that answer to one model name, and the requests that wait for them."""

from __future__ import annotations

import bisect
import statistics
from operator import attrgetter
from typing import Generic

from dprouter.routing import room
from dprouter.routing.demand import AnswerLengths, Demand
from dprouter.routing.estimate import Estimator
from dprouter.routing.ledger import Backend, Lease, Target
from dprouter.routing.policies import Policy, least_tokens
from dprouter.routing.queue import FairQueue, Ticket

TICK = 0.05  # seconds between calls of `dispatch` while requests wait
_LOOK_AHEAD = 16
_SMALL_FLEET = 32
_MIN_SAMPLES = 4
_SAME_SPEED = 1.25
_SPEED_INTERVAL = 0.5
_SPEED_EXPIRY = 30.0


class Pool(Generic[Target]):
    """Call `dispatch` when a backend may have gained room, and now and then while requests wait."""

    def __init__(self, policy: Policy = least_tokens) -> None:
        self.policy = policy
        self.backends: list[Backend[Target]] = []  # in the order of their turns
        self.queue: FairQueue[Target] = FairQueue()
        self.answer_lengths = AnswerLengths()
        self.estimator = Estimator()
        self.has_served = False
        self._dispatched = self._speeds_compared = float("-inf")

    def add(self, backend: Backend[Target], now: float) -> None:
        backend.joined = now
        backend.turn = self.backends[0].turn if self.backends else 0.0
        bisect.insort(self.backends, backend, key=attrgetter("turn"))
        self.has_served = True

    def remove(self, backend: Backend[Target]) -> None:
        """Take a backend out, and move its requests off it."""
        self.backends.remove(backend)
        for lease in list(backend.leases):
            if lease.on_revoke:
                lease.on_revoke()

    def acquire(self, demand: Demand, now: float) -> Lease[Target] | None:
        """Return a lease if the request need not wait."""
        if self.queue.count:
            return None
        best = self._best(demand, now)
        if best is None or self._must_wait(best, demand, now):
            return None
        return self._lease(best, demand, now)

    def enqueue(self, ticket: Ticket[Target], arrived: float) -> None:
        """Later requests may pass this one for as long as its own prompt would take to read."""
        demand, handicap = ticket.demand, 0.0
        if self._holds_back and self.backends:
            depth = max(backend.cache.match(demand.blocks) for backend in self.backends)
            handicap = demand.work(depth) / max(backend.rate for backend in self.backends)
        self.queue.add(ticket, arrived + handicap)

    def dispatch(self, now: float) -> None:
        # In a large fleet, going through the queue at every event would be all that we did.
        is_too_soon = len(self.backends) > _SMALL_FLEET and now - self._dispatched < TICK / 2
        if self.queue.count and not is_too_soon:
            self._dispatched = now
            for ticket, lease in self._serve_queue(now):
                self.queue.remove(ticket)
                ticket.on_lease(lease)

    def release(self, lease: Lease[Target], now: float, answer_tokens: int | None = None) -> None:
        """`answer_tokens` is given for a whole answer. Only the first release counts."""
        demand = lease.demand
        if lease.release(now, answer_tokens):
            if answer_tokens and demand.answers:
                self.answer_lengths.learn(demand.max_tokens, answer_tokens / demand.answers)
            if now - self._speeds_compared > _SPEED_INTERVAL:
                self._compare_speeds(now)
            self.dispatch(now)

    @property
    def _holds_back(self) -> bool:
        """The simple policies send a request on at once, unless `max_concurrency` forbids it."""
        return self.policy is least_tokens

    def _best(self, demand: Demand, now: float) -> Backend[Target] | None:
        able = room.able(demand, self.backends)
        candidates = list(filter(room.has_slot if self._holds_back else room.is_under_cap, able))
        return self.policy(demand, candidates, now) if candidates else None

    def _must_wait(self, backend: Backend[Target], demand: Demand, now: float) -> bool:
        return self._holds_back and room.must_wait(backend, demand, now)

    def _is_open(self, backend: Backend[Target], now: float) -> bool:
        if self._holds_back:
            return backend.ready and room.has_slot(backend) and not room.is_behind(backend, now)
        return backend.ready and room.is_under_cap(backend)

    def _serve_queue(self, now: float) -> list[tuple[Ticket[Target], Lease[Target]]]:
        """A request that has to wait keeps those behind it off the backend that it waits for."""
        open_to_others = {backend for backend in self.backends if self._is_open(backend, now)}
        served, may_pass = [], max(_LOOK_AHEAD, len(self.backends))
        for ticket in self.queue.in_order():
            if not (open_to_others and may_pass):
                break
            demand = ticket.demand
            best = self._best(demand, now)
            if best is None:
                # One that waits for a particular replica must not hide the rest from the others.
                may_pass -= not (demand.accepts or demand.probation)
            elif best in open_to_others and not self._must_wait(best, demand, now):
                served.append((ticket, self._lease(best, demand, now)))
                if not self._is_open(best, now):
                    open_to_others.remove(best)
            else:
                may_pass -= 1
                best.promised_work += demand.work(best.cache.match(demand.blocks))
                open_to_others.discard(best)
        for backend in self.backends:
            backend.promised_work = 0
        return served

    def _lease(self, backend: Backend[Target], demand: Demand, now: float) -> Lease[Target]:
        # A box's turn comes round once for each of its replicas. None saves up more than one.
        backend.turn = min(backend.turn, self.backends[0].turn + 1) + 1 / backend.replicas
        self.backends.remove(backend)
        bisect.insort(self.backends, backend, key=attrgetter("turn"))
        self.queue.charge(demand)
        return Lease(backend, demand, now)

    def _compare_speeds(self, now: float) -> None:
        """Small differences are noise, and a backend that has been idle gets another chance."""
        self._speeds_compared = now
        rates = {
            backend: backend.work_rate.value
            for backend in self.backends
            if backend.work_rate.samples >= _MIN_SAMPLES
            and now - backend.last_progress < _SPEED_EXPIRY
        }
        usual = statistics.median_high(rates.values()) if rates else 1.0
        for backend in self.backends:
            speed = rates.get(backend, usual) / usual
            backend.speed = 1.0 if 1 / _SAME_SPEED < speed < _SAME_SPEED else speed
