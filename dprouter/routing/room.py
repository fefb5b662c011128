"""Whether a backend should be given a request now. One that waits here can still go anywhere."""

from __future__ import annotations

from typing import Any

from dprouter.routing.demand import Demand
from dprouter.routing.ledger import Backend

_ENOUGH_BACKLOG = 4096  # work
_SLOWEST_PACE = 5000.0  # work per second; the engine's own queue is as good for slower ones
_ESTIMATE_ERROR = 1.15
_ANSWERS_AT_ONCE = 8
_FIRST_LIMIT = 256


def able(demand: Demand, backends: list[Backend[Any]]) -> list[Backend[Any]]:
    """The ready backends that could take the request, given time."""
    ready = [
        b for b in backends if b.ready and (demand.accepts is None or demand.accepts(b.target))
    ]
    if demand.probation:
        ready = [b for b in ready if not (b.probationer and b.probationer.is_on_probation())]
    contexts = {backend.capacity.context for backend in ready}
    if len(contexts) > 1:
        answer = demand.max_tokens or demand.answer_tokens
        needed = demand.prompt_tokens / demand.prompts * _ESTIMATE_ERROR + answer
        # What fits nowhere goes to the largest, which knows the true count and will say so.
        needed = min(needed, max(context or needed for context in contexts))
        ready = [b for b in ready if (b.capacity.context or needed) >= needed]
    if demand.avoid:
        ready = [backend for backend in ready if backend not in demand.avoid] or ready
    return ready


def is_under_cap(backend: Backend[Any]) -> bool:
    cap = backend.capacity.max_concurrency
    return cap is None or len(backend.leases) < cap


def has_slot(backend: Backend[Any]) -> bool:
    limit = backend.capacity.slots or backend.admission_limit
    return (limit is None or len(backend.leases) < limit) and is_under_cap(backend)


def must_wait(backend: Backend[Any], demand: Demand, now: float) -> bool:
    """Whether the request would only join the engine's own queue there."""
    if is_behind(backend, now):
        return True
    is_tight = kv_shortage(backend, demand, 0) > 0
    return is_tight and kv_shortage(backend, demand, backend.cache.match(demand.blocks)) > 0


def kv_shortage(backend: Backend[Any], demand: Demand, depth: int) -> float:
    """How many tokens of its cache must be freed first. `depth` blocks of the prompt are there."""
    kv_tokens = backend.capacity.kv_tokens
    # What can never fit is not waited for: the engine will refuse it, or take it in parts.
    if kv_tokens is None or not backend.leases or demand.prompt_tokens > kv_tokens:
        return 0.0
    answers = min(demand.answers, _ANSWERS_AT_ONCE) * demand.answer_tokens
    needed: float = backend.context - backend.shared_context + demand.prompt_tokens + answers
    if depth and demand.blocks[depth - 1] in backend.anchors:
        needed -= demand.cached_tokens(depth)
    return max(needed - kv_tokens, 0.0)


def is_behind(backend: Backend[Any], now: float) -> bool:
    """Whether it has prompts enough for its next step. A stalled one looks caught up in time."""
    if len(backend.prefilling) < backend.replicas:
        return False
    enough = _ENOUGH_BACKLOG * backend.replicas
    if backend.backlog(now) <= enough:
        return False
    done = (now - backend.prefill_since) * max(backend.rate, _SLOWEST_PACE)
    return backend.queued_work - done > enough


def note_load(backend: Backend[Any], *, running: int, waiting: int, ours: int) -> None:
    """Take in the engine's own counts. `ours` is the most sequences that we had on it meanwhile.

    Only the part that isn't ours is kept, so a stale figure can't hide what we have sent since.
    """
    foreign = max(running + waiting - ours, 0)
    backend.foreign = min(foreign, (backend.foreign + foreign + 1) // 2)
    slack = max(8, running // 4)
    if waiting > slack:
        backend.admission_limit = running + slack
    else:
        backend.admission_limit = max(_FIRST_LIMIT * backend.replicas, 2 * len(backend.leases))
