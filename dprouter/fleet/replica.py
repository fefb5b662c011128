"""One replica: runs an engine, replaces it when it fails, and owns its state."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.engines import Engine, Site, open_engine
from dprouter.fleet.health import watch_health
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.probes import Probes
from dprouter.fleet.racing import race
from dprouter.fleet.states import TRANSITIONS, Event, State
from dprouter.routing.ledger import Backend
from dprouter.routing.pool import Pool

log = logging.getLogger("dprouter")

MAX_CRASHES = 5  # in a row
_FIRST_BACKOFF = 0.5
# An engine that ran this long, or answered this many, was not in a crash loop.
_STABLE_SECONDS = 60.0
_STABLE_ANSWERS = 10


class Replica:
    def __init__(
        self, spec: ReplicaSpec, pool: Pool[Endpoint], site: Site, on_change: Callable[[], None]
    ) -> None:
        self.spec = spec
        self.state = State.STOPPED
        self.backend: Backend[Endpoint] | None = None
        self.restarts = 0
        self.last_failure: Finding | None = None
        self._pool = pool
        self._site = site
        self._on_change = on_change
        self._engine: Engine | None = None
        self._life: asyncio.Task[None] | None = None
        self._stopping = False
        self._crashes = 0

    @property
    def pid(self) -> int | None:
        return self._engine.pid if self._engine else None

    @property
    def probes(self) -> Probes | None:
        return self._engine.probes if self._engine else None

    def start(self) -> None:
        self._crashes, self._stopping = 0, False
        self._tell(Event.START)
        self._life = asyncio.create_task(self._live())

    def drain(self) -> None:
        if Event.DRAIN in TRANSITIONS[self.state]:
            self._tell(Event.DRAIN)

    async def stop(self) -> None:
        """Ask the engine to exit, and wait. Cancelling this kills it at once."""
        self._stopping = True
        try:
            if self._engine:
                await self._engine.stop()
        finally:
            if self._life:
                self._life.cancel()
                await asyncio.wait([self._life])
            self._tell(Event.STOP)

    async def _live(self) -> None:
        while True:
            failure = await self._run_engine()
            if self._stopping:
                return
            self._crashes += 1
            gives_up = self._crashes >= MAX_CRASHES and not self.spec.url
            self._record(failure)
            self._tell(Event.GAVE_UP if gives_up else Event.CRASHED)
            if self.state is not State.BACKOFF:
                return
            await asyncio.sleep(_FIRST_BACKOFF * 2 ** min(self._crashes - 1, MAX_CRASHES))
            self.restarts += 1
            self._tell(Event.START)

    async def _run_engine(self) -> Finding:
        """Run one engine from its launch to its end, and return what ended it."""
        try:
            async with open_engine(self.spec, self._site) as engine:
                self._engine, began = engine, time.monotonic()
                self._tell(Event.LAUNCHED)
                await engine.start()
                log.info("%s: ready after %.1f s", self.spec.id, time.monotonic() - began)
                await self._serve(engine)
        except Problem as problem:
            return problem.finding
        except OSError as error:
            return Finding("unknown", f"The engine could not be run: {error}", "")
        finally:
            self._engine = None
        raise AssertionError("an engine's watchers end only by raising")

    async def _serve(self, engine: Engine) -> None:
        backend = self.backend = Backend(self.spec.id, self.restarts, engine.probes.endpoint)
        self._pool.backends.append(backend)
        self._tell(Event.ANSWERED)
        since = time.monotonic()
        try:
            await race(engine.watch(), watch_health(engine.probes, backend, self._tell))
        finally:
            self._tell(Event.MISSED_CHECK)
            self._pool.backends.remove(backend)
            self.backend = None
            if time.monotonic() - since > _STABLE_SECONDS or backend.answered >= _STABLE_ANSWERS:
                self._crashes = 0

    def _record(self, failure: Finding) -> None:
        if not self.spec.url:
            failure = msgspec.structs.replace(failure, log=str(self._site.log_of(self.spec.id)))
        self.last_failure = failure
        log.error("%s: %s", self.spec.id, failure)

    def _tell(self, event: Event) -> None:
        before, self.state = self.state, TRANSITIONS[self.state][event]
        if self.state is before:
            return
        if self.backend:
            self.backend.ready = self.state is State.READY
        if self.state is State.FAILED:
            log.error("%s: failed, and will not be restarted", self.spec.id)
        self._on_change()
