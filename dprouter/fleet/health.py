"""Judges a running engine."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.probes import Health, Probes
from dprouter.fleet.states import Event
from dprouter.routing.ledger import Backend

_INTERVAL = 2.0
_RECHECK = 0.5
_MAX_REFUSALS = 4
# A busy, healthy vLLM has taken 40 s over a health check.
_MAX_SILENCE = 60.0


async def watch_health(
    probes: Probes, backend: Backend[Endpoint], tell: Callable[[Event], None]
) -> None:
    """Tell of each check's result, and raise when the engine has to be replaced."""
    clock = asyncio.get_running_loop().time
    fault_reported = backend.target.fault_reported
    refusals, last_well = 0, clock()
    while refusals < _MAX_REFUSALS and clock() - last_well < _MAX_SILENCE:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(fault_reported.wait(), _RECHECK if refusals else _INTERVAL)
        fault_reported.clear()
        asked = clock()
        health = await probes.health()
        # Tokens that flow prove life better than any probe.
        if health is Health.WELL or (health is Health.LATE and backend.last_progress > asked):
            refusals, last_well = 0, clock()
            tell(Event.ANSWERED)
        else:
            refusals += health is Health.UNWELL
            tell(Event.MISSED_CHECK)
            await asyncio.sleep(_RECHECK)
    raise Problem(
        Finding(
            "engine-crash" if refusals >= _MAX_REFUSALS else "hang",
            "The engine stopped passing health checks.",
            "Its log may say why.",
            evidence=probes.last_answer,
        )
    )
