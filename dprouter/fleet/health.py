"""Asks a running engine how it is: now and then, and at once when a request has failed on it."""

from __future__ import annotations

import asyncio
import contextlib

from dprouter.diagnosis.catalog import finding_for
from dprouter.diagnosis.finding import Problem
from dprouter.fleet.probes import Health
from dprouter.fleet.watch import Watch

_INTERVAL = 4.0
_RECHECK = 0.4
_MAX_REFUSALS = 4
_FAULTS_IN_A_ROW = 5
_PROBE_TIMEOUT = 5.0


class HealthWatch(Watch):
    """Raises when the engine has to be replaced. One that is only silent is left to `HangWatch`."""

    _counts_at_last_answer = (0, 0)

    async def run(self) -> None:
        inquest = self._backend.target.inquest
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    inquest.opened.wait(), _INTERVAL * self._site.polling_stretch
                )
            was_reported, heard = inquest.opened.is_set(), inquest.hear()
            await self._check()
            if was_reported:
                await asyncio.sleep(_RECHECK)  # a dying engine fails its requests first
                self._engine.examine()
                await self._check()
                await self._check_that_it_can_answer()
                inquest.acquit(heard)

    async def _check(self) -> None:
        probes = self._engine.probes
        for _ in range(_MAX_REFUSALS):
            health = await probes.health()
            probes.is_late = health is Health.LATE
            self._doubt("health", health is Health.UNWELL)
            if health is not Health.UNWELL:
                return
            await asyncio.sleep(_RECHECK)
        # One that somebody else is shutting down may be finishing our requests.
        if not (self._engine.spec.url and self._backend.leases):
            raise self._crash("The engine stopped passing its health checks.")

    async def _check_that_it_can_answer(self) -> None:
        """An engine that fails every request can still pass its health checks."""
        answered, reports = self._backend.answered, self._backend.target.inquest.reports
        if answered > self._counts_at_last_answer[0]:
            self._counts_at_last_answer = (answered, reports)
        elif reports - self._counts_at_last_answer[1] >= _FAULTS_IN_A_ROW:
            self._counts_at_last_answer = (answered, reports)
            if await self._engine.probes.one_token(_PROBE_TIMEOUT) is Health.UNWELL:
                raise self._crash("The engine fails every request.")

    def _crash(self, message: str) -> Problem:
        symptom = finding_for("engine-crash", message, self._engine.probes.last_answer)
        return Problem(self._engine.explain(symptom))
