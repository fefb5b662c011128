"""Judges an engine by its progress. A frozen one can go on passing its health checks for ever."""

from __future__ import annotations

import asyncio

from dprouter.diagnosis.catalog import finding_for
from dprouter.diagnosis.finding import Problem
from dprouter.fleet.probes import Health
from dprouter.fleet.watch import Watch

# Shares of `timeouts.hang`.
_PROBE_AFTER = 1 / 6
_AVOID_AFTER = 1 / 3
# Tokens a second that a slow engine is given for its prefill, before and after it is measured.
_UNKNOWN_RATE = 250.0
_SLOW_RATE = 2000.0
_LONGEST_UNSEEN_ANSWER = 3600.0


class HangWatch(Watch):
    _is_silent = False

    async def run(self) -> None:
        self._alive_at = _now()
        probe: asyncio.Task[None] | None = None
        try:
            while True:
                patience = self._site.timeouts.hang
                await asyncio.sleep(min(patience / 12, 1.0 if self._backend.leases else 2.5))
                silence = self._silence()
                if silence > patience * _PROBE_AFTER and (probe is None or probe.done()):
                    probe = asyncio.create_task(self._probe())
                if silence > patience * _AVOID_AFTER:
                    silence -= self._prefill_allowance()
                self._is_silent = silence > patience * _AVOID_AFTER
                self._doubt("silence", self._is_silent)
                if silence > patience:
                    message = f"The engine made no progress for {patience:g} s."
                    symptom = finding_for("hang", message, "a one-token request got no answer")
                    raise Problem(self._engine.explain(symptom))
        finally:
            if probe:
                probe.cancel()

    def _silence(self) -> float:
        backend, now = self._backend, _now()
        has_work = backend.leases or self._engine.probes.is_late
        if not has_work and not self._is_silent:
            self._alive_at = now
        silence = now - max(self._alive_at, backend.last_progress)
        if silence > self._site.timeouts.hang * _PROBE_AFTER and self._computes_unseen(now):
            self._alive_at = now
        return silence

    async def _probe(self) -> None:
        if await self._engine.probes.one_token(timeout=None) in (Health.WELL, Health.UNKNOWN):
            self._alive_at = _now()

    def _computes_unseen(self, now: float) -> bool:
        """With no stream and no counter to watch, and a probe that may queue, CPU time must do."""
        leases = self._backend.leases
        if self._engine.spec.profile.metrics.progress or any(x.generated for x in leases):
            return False
        youngest = max((lease.began for lease in leases), default=0.0)
        return now - youngest < _LONGEST_UNSEEN_ANSWER and self._engine.is_computing()

    def _prefill_allowance(self) -> float:
        backend = self._backend
        unanswered = [lease for lease in backend.leases if not lease.generated]
        rate = backend.rate / 2 if backend.prefill_rate.samples else _UNKNOWN_RATE
        if len(unanswered) == len(backend.leases):
            # Many unstreamed requests look unread for ever, but only the oldest can be blocking.
            largest = max((lease.work for lease in unanswered), default=0)
            return max(backend.queued_work, largest) / min(rate, _SLOW_RATE)
        # What came after the streams fell silent can't be why they did.
        went_quiet = backend.last_progress + 1
        return sum(x.work for x in backend.prefilling if x.began < went_quiet) / rate


def _now() -> float:
    return asyncio.get_running_loop().time()
