"""Whose request a full queue turns away: the newest of the lowest priority's largest tenant."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dprouter.routing.demand import Demand, Tenant

Waiter = TypeVar("Waiter")
_Rank = tuple[float, int, int, str]  # the lowest is shed first


@dataclass(slots=True)
class _Share(Generic[Waiter]):
    waiters: dict[Waiter, None] = field(default_factory=dict)  # oldest first
    size: int = 0
    ranks: tuple[_Rank, ...] = ()  # by count, and by size


class Occupancy(Generic[Waiter]):
    """What waits for all the models together."""

    def __init__(self) -> None:
        self.count = self.size = 0
        self._shares: dict[Tenant, _Share[Waiter]] = {}
        self._rankings: tuple[list[_Rank], list[_Rank]] = ([], [])
        self._size_by_weight: Counter[float] = Counter()
        self._changes = itertools.count()

    def add(self, waiter: Waiter, demand: Demand) -> None:
        self.count, self.size = self.count + 1, self.size + demand.size
        self._size_by_weight[demand.tenant.weight] += demand.size
        if not demand.avoid:  # a request that was let in once is not turned away
            share = self._shares.setdefault(demand.tenant, _Share())
            share.waiters[waiter] = None
            share.size += demand.size
            self._rank(demand.tenant)

    def remove(self, waiter: Waiter, demand: Demand) -> None:
        self.count, self.size = self.count - 1, self.size - demand.size
        self._size_by_weight[demand.tenant.weight] -= demand.size
        if not demand.avoid:
            share = self._shares[demand.tenant]
            del share.waiters[waiter]
            share.size -= demand.size
            self._rank(demand.tenant)

    def size_above(self, tenant: Tenant) -> int:
        """The bytes of higher priorities, which that tenant can't displace."""
        return sum(size for weight, size in self._size_by_weight.items() if weight > tenant.weight)

    def to_shed(self, max_count: int, max_size: int) -> Waiter | None:
        """The next to remove, while a bound is passed. A tenant's size is by that bound."""
        if not self._shares or (self.count <= max_count and self.size <= max_size):
            return None
        by_count, by_size = self._rankings
        weight, _, _, name = (by_size if self.size > max_size else by_count)[0]
        return next(reversed(self._shares[Tenant(name, weight)].waiters))

    def _rank(self, tenant: Tenant) -> None:
        share = self._shares[tenant]
        for ranking, rank in zip(self._rankings, share.ranks, strict=False):
            del ranking[bisect.bisect_left(ranking, rank)]
        if not share.waiters:
            del self._shares[tenant]
            return
        recency = -next(self._changes)  # so that a newcomer loses a tie
        amounts = len(share.waiters), share.size
        share.ranks = tuple((tenant.weight, -amount, recency, tenant.name) for amount in amounts)
        for ranking, rank in zip(self._rankings, share.ranks, strict=True):
            bisect.insort(ranking, rank)
