"""Judges a running engine."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from dprouter.diagnosis.catalog import finding_for
from dprouter.diagnosis.finding import Problem
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.local import LocalEngine
from dprouter.fleet.probes import Health
from dprouter.fleet.remote import RemoteEngine
from dprouter.fleet.states import Event
from dprouter.routing.ledger import Backend

Engine = LocalEngine | RemoteEngine

_INTERVAL = 2.0
_RECHECK = 0.5
_MAX_REFUSALS = 4
# A busy, healthy vLLM has taken 40 s over a health check.
_MAX_SILENCE = 60.0


class HealthWatch:
    """Tells of each check's result, and raises when the engine has to be replaced."""

    def __init__(
        self, engine: Engine, backend: Backend[Endpoint], tell: Callable[[Event], None]
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._tell = tell
        self._clock = asyncio.get_running_loop().time

    async def run(self) -> None:
        inquest = self._backend.target.inquest
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(inquest.opened.wait(), _INTERVAL)
            await self._until_well()
            if inquest.opened.is_set():
                await asyncio.sleep(_RECHECK)  # a dying engine fails its requests first
                self._engine.examine()
                await self._until_well()
                inquest.acquit()

    async def _until_well(self) -> None:
        probes = self._engine.probes
        began, refusals = self._clock(), 0
        while True:
            asked = self._clock()
            health = await probes.health()
            # Tokens that flow prove life better than any probe.
            flowing = self._backend.last_progress > asked
            if health is Health.WELL or (health is Health.LATE and flowing):
                self._tell(Event.ANSWERED)
                return
            self._tell(Event.MISSED_CHECK)
            refusals += health is Health.UNWELL
            if refusals >= _MAX_REFUSALS or self._clock() - began > _MAX_SILENCE:
                cause = "engine-crash" if health is Health.UNWELL else "hang"
                message = "The engine stopped passing its health checks."
                raise Problem(self._engine.explain(finding_for(cause, message, probes.last_answer)))
            await asyncio.sleep(_RECHECK)
