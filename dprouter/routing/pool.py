"""The backends that answer to one model name, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Generic

from dprouter.routing.ledger import Backend, Demand, Lease, Target

POLICIES: dict[str, Callable[[Backend[Any]], float]] = {
    "raw_tokens": lambda backend: backend.outstanding_tokens,
    "least_requests": lambda backend: len(backend.leases),
    "round_robin": lambda backend: 0,
}


class Pool(Generic[Target]):
    def __init__(self, policy: str) -> None:
        self.policy = policy
        self.backends: list[Backend[Target]] = []  # least recently chosen first, to break ties

    def acquire(self, demand: Demand, avoid: Collection[str] = ()) -> Lease[Target] | None:
        ready = [b for b in self.backends if b.ready and b.id not in avoid]
        if not ready:
            return None
        chosen = min(ready, key=POLICIES[self.policy])
        self.backends.remove(chosen)
        self.backends.append(chosen)
        return Lease(chosen, demand)
