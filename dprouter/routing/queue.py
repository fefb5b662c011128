"""The order in which waiting requests are served.

Tenants take turns by tokens, in proportion to their weights. Within a tenant, a request's place is
its arrival plus a handicap for its size: short ones pass long ones, but only for so long.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic

from dprouter.routing.demand import Demand
from dprouter.routing.ledger import Lease, Target


@dataclass(eq=False, slots=True)
class Ticket(Generic[Target]):
    demand: Demand
    on_lease: Callable[[Lease[Target]], None]
    place: tuple[float, int] = (0.0, 0)


@dataclass(slots=True)
class _Line(Generic[Target]):
    tickets: list[Ticket[Target]] = field(default_factory=list)
    served: float = 0.0  # tokens, divided by the tenant's weight


class FairQueue(Generic[Target]):
    def __init__(self) -> None:
        self._lines: dict[str, _Line[Target]] = {}
        self._waiting: dict[str, _Line[Target]] = {}
        self._arrivals = itertools.count()
        self._floor = 0.0  # a tenant that was away saves up no credit
        self.count = 0
        self.size = 0

    def add(self, ticket: Ticket[Target], due: float) -> None:
        ticket.place = (due, next(self._arrivals))
        line = self._waiting[ticket.demand.tenant.name] = self._line(ticket.demand)
        bisect.insort(line.tickets, ticket, key=_place)
        self.count += 1
        self.size += ticket.demand.size

    def remove(self, ticket: Ticket[Target]) -> None:
        """Take a ticket out, if it is still here."""
        name = ticket.demand.tenant.name
        tickets = self._waiting[name].tickets if name in self._waiting else []
        at = bisect.bisect_left(tickets, ticket.place, key=_place)
        if at < len(tickets) and tickets[at] is ticket:
            del tickets[at]
            self.count -= 1
            self.size -= ticket.demand.size
            if not tickets:
                del self._waiting[name]

    def charge(self, demand: Demand) -> None:
        """Count a request that is being served, whether or not it had to wait."""
        line = self._line(demand)
        self._floor = min([line.served, *(other.served for other in self._waiting.values())])
        line.served += demand.tokens / demand.tenant.weight

    def in_order(self) -> Iterator[Ticket[Target]]:
        turns = heapq.merge(*map(_turns, self._waiting.values()))
        return (ticket for _, _, ticket in turns)

    def _line(self, demand: Demand) -> _Line[Target]:
        line = self._lines.get(demand.tenant.name)
        if line is None:
            line = self._lines[demand.tenant.name] = _Line()
        if not line.tickets:
            line.served = max(line.served, self._floor)
        return line


def _turns(line: _Line[Target]) -> Iterator[tuple[float, tuple[float, int], Ticket[Target]]]:
    served = line.served
    for ticket in line.tickets:
        served += ticket.demand.tokens / ticket.demand.tenant.weight
        yield served, ticket.place, ticket


def _place(ticket: Ticket[Target]) -> tuple[float, int]:
    return ticket.place
