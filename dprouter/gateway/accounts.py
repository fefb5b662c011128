"""The bookkeeping at the end of an attempt."""

from __future__ import annotations

import asyncio
import math

from dprouter.engine.endpoint import Endpoint
from dprouter.gateway.call import Call
from dprouter.gateway.streams.shapes import Usage
from dprouter.routing.demand import Used
from dprouter.routing.ledger import Lease
from dprouter.telemetry.meters import Meters
from dprouter.telemetry.trace import CLIENT_LEFT

_NONSENSE = 100  # times the estimate
_FASTEST = 2000  # tokens a second, in one answer


def settle(
    call: Call,
    lease: Lease[Endpoint],
    usage: Usage | None,
    status: int,
    carried: int,
    meters: Meters,
) -> None:
    """Release the lease and count its tokens: by the engine's word, or else by estimate.

    `carried` is the part of the engine's prompt that the client got as answer.
    """
    ran = call.route.runs_model
    prompt = answer = 0
    cached = None
    if ran and usage:
        prompt, cached, answer = usage.prompt, usage.cached, usage.answer
        if call.teaches and not carried:
            call.pool.estimator.learn(call.prompt.measure, prompt)
    elif ran and (lease.generated or status in (200, CLIENT_LEFT)):
        prompt, answer = lease.demand.prompt_tokens + carried, lease.generated
    # Routing is spared counts that can't be true, as it would remember them.
    now, estimate = asyncio.get_running_loop().time(), lease.demand.prompt_tokens
    is_plausible = estimate / _NONSENSE < prompt < estimate * _NONSENSE
    longest = min(call.max_tokens or math.inf, _FASTEST * (1 + now - lease.began))
    used = Used(
        prompt if is_plausible or not (ran and usage) else estimate,
        int(min(answer, call.choices * longest)),
        cached,
        is_whole=ran and status == 200,
    )
    call.pool.release(lease, now, used)

    replica, trace = meters.replicas[lease.backend.id], call.trace
    replica.attempts[status] += 1
    replica.prompt_tokens += prompt
    replica.cached_tokens += cached or 0
    replica.generated_tokens += answer
    if prompt or answer:
        trace.prompt_tokens, trace.generated_tokens = max(prompt - carried, 0), carried + answer
        trace.cached_tokens = min(cached or 0, trace.prompt_tokens)
