"""The token ledger: what each backend owes, held as one lease for each attempt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, TypeVar

Target = TypeVar("Target")


@dataclass(slots=True)
class Demand:
    """What routing knows of a request."""

    prompt_tokens: int
    max_tokens: int


@dataclass(slots=True, eq=False)
class Backend(Generic[Target]):
    """One generation of a replica. A restart makes a new one, which no old lease can reach."""

    id: str
    generation: int
    target: Target  # how to reach it, which is no concern of routing's
    ready: bool = True
    leases: set[Lease[Target]] = field(default_factory=set)
    outstanding_tokens: int = 0
    answered: int = 0
    last_progress: float = 0.0


class Lease(Generic[Target]):
    """One attempt's claim on a backend, booked on creation."""

    __slots__ = ("_booked", "backend")

    def __init__(self, backend: Backend[Target], demand: Demand) -> None:
        self.backend = backend
        self._booked = demand.prompt_tokens + demand.max_tokens
        backend.leases.add(self)
        backend.outstanding_tokens += self._booked

    def progress(self, now: float) -> None:
        self.backend.last_progress = now

    def release(self, *, answered: bool) -> None:
        """Give the booking back. Only the first call counts."""
        backend = self.backend
        if self in backend.leases:
            backend.leases.remove(self)
            backend.outstanding_tokens -= self._booked
            backend.answered += answered
