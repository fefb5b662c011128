"""The token ledger: what each backend owes, held as one lease for each attempt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dprouter.routing.demand import Demand
from dprouter.routing.prefix import PrefixIndex
from dprouter.routing.work import CONTEXT, STEP, Rate

Target = TypeVar("Target")

_ASSUMED_KV_TOKENS = 200_000
_GUESSED_RATE = 15_000.0


@dataclass(frozen=True, slots=True)
class Capacity:
    """Each is None where the engine doesn't say."""

    kv_tokens: int | None = None
    context: int | None = None  # the most tokens in one request
    slots: int | None = None  # requests that it runs at once
    max_concurrency: int | None = None  # the operator's limit


@dataclass(slots=True, eq=False)
class Backend(Generic[Target]):
    """One run of a replica's engine. A restart makes a new one, which no old lease can reach."""

    id: str
    target: Target  # how to reach it, which is no concern of routing's
    capacity: Capacity = Capacity()
    ready: bool = True
    replicas: int = 1  # more for a whole box
    joined: float = 0.0
    turn: float = 0.0  # the lowest wins a tie

    leases: set[Lease[Target]] = field(default_factory=set)
    prefilling: dict[Lease[Target], None] = field(default_factory=dict)  # oldest first
    prefill_since: float = 0.0  # when the oldest one's turn came
    queued_work: int = 0
    promised_work: int = 0  # of the waiting requests that are ahead in the queue
    sequences: int = 0
    context: int = 0  # tokens that its sequences attend to
    shared_context: int = 0  # the part of it that is counted more than once
    raw_tokens: int = 0

    cache: PrefixIndex = field(default_factory=PrefixIndex)
    anchors: Counter[int] = field(default_factory=Counter)  # leases by their last cached block

    probationer: Lease[Target] | None = None
    foreign: int = 0  # sequences that other clients have put on it
    admission_limit: int | None = None  # leases, while the engine has a queue of its own

    prefill_rate: Rate = field(default_factory=lambda: Rate(_GUESSED_RATE, memory=20))
    work_rate: Rate = field(default_factory=lambda: Rate(_GUESSED_RATE, memory=300))
    speed: float = 1.0  # relative to the pool's others
    prefilled: int = 0
    answered: int = 0
    last_progress: float = 0.0

    @property
    def outstanding_tokens(self) -> int:
        """Uncached prompt tokens not yet read, and answer tokens that are still expected."""
        return sum(lease.outstanding_tokens for lease in self.leases)

    @property
    def rate(self) -> float:
        return (self.prefill_rate if self.prefill_rate.samples else self.work_rate).value

    def backlog(self, now: float) -> float:
        """The prefill work that is left. An unstreamed reply's is released by the clock."""
        while self.prefilling:
            oldest = next(iter(self.prefilling))
            done = (now - self.prefill_since) * self.rate
            if oldest.demand.streams or done < oldest.work:
                return self.queued_work - min(done, oldest.work * 0.9)
            oldest.end_prefill(self.prefill_since + oldest.work / self.rate)
        return 0.0


class Lease(Generic[Target]):
    """One attempt's claim on a backend, booked on creation."""

    def __init__(self, backend: Backend[Target], demand: Demand, now: float) -> None:
        self.backend = backend
        self.demand = demand
        self.generated = 0
        self._is_open = True
        self.on_revoke: Callable[[], None] | None = None  # called if its backend is taken out
        depth = backend.cache.match(demand.blocks)
        self.cached_tokens = demand.cached_tokens(depth)
        self.work = demand.work(depth)
        self._anchor = demand.blocks[depth - 1] if depth else 0
        self._shared = self.cached_tokens if backend.anchors[self._anchor] else 0
        # An unstreamed answer grows unseen, so its mean length is booked from the start.
        unseen = 0 if demand.streams else demand.answers * demand.answer_tokens // 2
        self._booked = demand.prompt_tokens + unseen
        self.began = now
        self._prefilled_before = backend.prefilled
        self._context_before = backend.context
        self._work_ahead = backend.queued_work

        if not backend.prefilling:
            backend.prefill_since = now
        if demand.probation:
            backend.probationer = self
        backend.leases.add(self)
        backend.prefilling[self] = None
        backend.queued_work += self.work
        self._book(+1)
        capacity = backend.capacity.kv_tokens or _ASSUMED_KV_TOKENS
        backend.cache.add(demand.blocks, demand.tokens_per_byte, capacity)

    @property
    def outstanding_tokens(self) -> int:
        demand = self.demand
        unread = demand.prompt_tokens - self.cached_tokens if self in self.backend.prefilling else 0
        return unread + max(demand.answers * demand.answer_tokens - self.generated, 1)

    def may_be_in_prefill(self, now: float) -> bool:
        unseen_for = 10 + 3 * (self.work + self._work_ahead) / self.backend.rate
        return not self.generated and (self.demand.streams or now - self.began < unseen_for)

    def is_on_probation(self) -> bool:
        """Until its first token or, if that can't be seen, until the engine has outlived it."""
        unseen_for = 1.5 + 2 * (self.work + self._work_ahead) / self.backend.rate
        is_watched = self.demand.probation and not self.generated
        has_gone_on = self.backend.last_progress > self.began + unseen_for
        return is_watched and (self.demand.streams or not has_gone_on)

    def first_token(self, now: float) -> None:
        backend = self.backend
        if self in backend.prefilling:
            backend.prefill_rate.add(self.work + STEP, max(now - backend.prefill_since, 0))
            self.end_prefill(now)
            backend.prefill_since = now

    def progress(self, tokens: int, now: float) -> None:
        if self._is_open:
            backend = self.backend
            self.generated += tokens
            backend.context += tokens
            backend.last_progress = now

    def end_prefill(self, when: float) -> None:
        backend = self.backend
        if self in backend.prefilling:
            if self is next(iter(backend.prefilling)):
                backend.prefill_since = when
            del backend.prefilling[self]
            backend.queued_work -= self.work
            backend.prefilled += self.work

    def release(self, now: float, answer_tokens: int | None = None) -> bool:
        """Give the booking back, with the answer's length if it is whole. True the first time."""
        backend = self.backend
        if not self._is_open:
            return False
        self.end_prefill(now)
        if answer_tokens is not None:
            steps = answer_tokens / max(self.demand.answers, 1)
            context = (self._context_before + backend.context) / 2 / backend.replicas
            step = max(STEP, backend.sequences / backend.replicas) + CONTEXT * context
            others = (backend.prefilled - self._prefilled_before - self.work) / backend.replicas
            work = steps * step + self.work + others
            backend.work_rate.add(work, max(now - self.began, 0))
            backend.answered += 1
            backend.last_progress = now
        if backend.probationer is self:
            backend.probationer = None
        backend.leases.remove(self)
        self._is_open, self.on_revoke = False, None
        backend.context -= self.generated
        self._book(-1)
        return True

    def _book(self, sign: int) -> None:
        backend, demand = self.backend, self.demand
        backend.sequences += sign * max(demand.answers, 1)
        backend.context += sign * self._booked
        backend.shared_context += sign * self._shared
        allowed = demand.max_tokens or demand.answer_tokens
        backend.raw_tokens += sign * (demand.prompt_tokens + demand.answers * allowed)
        backend.anchors[self._anchor] += sign
        if not backend.anchors[self._anchor]:
            del backend.anchors[self._anchor]
