"""One replica: runs an engine, replaces it when it fails, and owns its state."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from dprouter.diagnosis.catalog import Reaction, finding_for, reaction_to
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.hangs import HangWatch
from dprouter.fleet.health import HealthWatch
from dprouter.fleet.load import LoadWatch, measure_capacity
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.probes import is_out_of_descriptors
from dprouter.fleet.racing import race
from dprouter.fleet.runs import Engine, ready_engine
from dprouter.fleet.site import Site
from dprouter.fleet.states import TRANSITIONS, Event, State
from dprouter.gpus.inventory import Gpu
from dprouter.routing.ledger import Backend
from dprouter.routing.pool import Pool

log = logging.getLogger("dprouter")

MAX_CRASHES = 5  # in a row
_FIRST_BACKOFF = 0.5
# An engine that ran this long, or answered this many, was not in a crash loop.
_STABLE_SECONDS = 60.0
_STABLE_ANSWERS = 10
_TIME_TO_REPORT = 0.05  # for the requests that were on an engine when it ended
_ADAPTERS_INTERVAL = 15.0
PATIENCE = 30.0
_EXPLAIN_AGAIN_AFTER = 300.0


class Replica:
    def __init__(
        self, spec: ReplicaSpec, pool: Pool[Endpoint], site: Site, on_change: Callable[[], None]
    ) -> None:
        self.spec = spec
        self.as_last_seen = spec  # with the profile of a box, if it has turned out to be one
        self.state = State.STOPPED
        self.engine: Engine | None = None
        self.backend: Backend[Endpoint] | None = None
        self.restarts: Counter[str] = Counter()  # by cause
        self.last_failure: Finding | None = None
        self.is_down = False  # whether that failure is what keeps it from serving
        self.last_gpus = spec.slot.gpus
        self.adapters: frozenset[str] = frozenset()  # as last listed, so also during a restart
        self.has_served = False
        self.follows_another = False  # whose memory may not be free yet
        self.control = asyncio.Lock()  # held by whoever is draining or restarting it
        self._pool = pool
        self._site = site
        self._on_change = on_change
        self._life: asyncio.Task[None] | None = None
        self._interruptions: asyncio.Queue[Finding] = asyncio.Queue()
        self._stopping = False
        self.crashes = 0
        self._last_served = time.monotonic()

    @property
    def is_coming(self) -> bool:
        """Whether a request that waits for this replica has reason to."""
        if self._stopping or self.state in (State.STOPPED, State.FAILED, State.DRAINING):
            return False
        if self.backend or (self.state is not State.WAITING and not self.spec.url):
            return True
        # Nothing says when a card will be free, or when a URL will answer again.
        return time.monotonic() - self._last_served < PATIENCE

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return () if self.spec.slot.floating and not self.engine else self.last_gpus

    @property
    def outstanding_tokens(self) -> int:
        """As its pool's policy counts them."""
        if self.backend is None:
            return 0
        is_raw = self.spec.entry.policy == "raw_tokens"
        return self.backend.raw_tokens if is_raw else self.backend.outstanding_tokens

    def start(self) -> None:
        self.crashes, self._stopping, self._last_served = 0, False, time.monotonic()
        self.is_down = False
        self._tell(Event.START)
        self._life = asyncio.create_task(self._live())

    def update(self, spec: ReplicaSpec) -> None:
        """Take a spec of the same identity."""
        self.spec = spec
        if self.backend:
            limit = spec.entry.max_concurrency
            self.backend.capacity = dataclasses.replace(
                self.backend.capacity, max_concurrency=limit
            )

    def interrupt(self, failure: Finding) -> None:
        """End the running engine, for a reason that it can't see itself."""
        if self.engine:
            self._interruptions.put_nowait(failure)

    def stop_admitting(self) -> None:
        if Event.DRAIN in TRANSITIONS[self.state]:
            self._tell(Event.DRAIN)

    async def drain(self) -> None:
        """Let its requests finish, up to the deadline, then stop."""
        self.stop_admitting()
        deadline = time.monotonic() + self._site.timeouts.drain
        while self.backend and self.backend.leases and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await self.stop()

    async def stop(self) -> None:
        """Ask the engine to exit, and wait. Cancelling this kills it at once."""
        self._stopping, self.is_down = True, False
        try:
            if self.engine:
                await self.engine.stop()
        finally:
            if self._life:
                self._life.cancel()
                await asyncio.wait([self._life])
            self._tell(Event.STOP)

    async def _live(self) -> None:
        try:
            while True:
                failure, was_serving = await self._run_engine()
                if self._stopping:
                    return
                self.crashes += 1
                self._record(failure)
                self._tell(
                    Event.CRASHED if self._may_retry(failure, was_serving) else Event.GAVE_UP
                )
                if self.state is not State.BACKOFF:
                    return
                await asyncio.sleep(_FIRST_BACKOFF * 2 ** min(self.crashes - 1, MAX_CRASHES))
                self.restarts[failure.cause] += 1
                self._tell(Event.START)
        finally:
            self._site.cards.release(self.spec.id)

    def _may_retry(self, failure: Finding, was_serving: bool) -> bool:
        if self.spec.url:
            return True
        reaction = reaction_to(failure.cause)
        if reaction is Reaction.RETIRE_GPU:
            self._site.cards.retire(self.last_gpus, failure)
            return self.spec.slot.floating
        # What ends a serving engine may have been one request; what ends a start will end the next.
        is_config_fault = reaction is Reaction.GIVE_UP or failure.cause == "gpu-out-of-memory"
        return self.crashes < MAX_CRASHES and (was_serving or not is_config_fault)

    async def _run_engine(self) -> tuple[Finding, bool]:
        """Run one engine to its end. Return what ended it, and whether it had become ready."""
        self._interruptions = asyncio.Queue()
        began = time.monotonic()
        try:
            async with ready_engine(
                self.spec,
                self._site,
                is_restart=self.has_served or self.follows_another or self.crashes > 0,
                on_launch=self._on_launch,
                on_obstacle=self._record,
            ) as engine:
                log.info("%s: ready after %.1f s", self.spec.id, time.monotonic() - began)
                return await self._serve(engine), True
        except Problem as problem:
            return problem.finding, False
        except Exception as error:  # a replica must never be left without a supervisor
            self.crashes -= is_out_of_descriptors(error)  # our trouble, not the engine's
            if not isinstance(error, OSError):
                log.exception("%s: a bug in dprouter", self.spec.id)
            return finding_for("unknown", "The engine could not be run.", repr(error)), False
        finally:
            self.engine = None

    def _on_launch(self, engine: Engine) -> None:
        self.engine, self.last_gpus = engine, engine.spec.slot.gpus
        self._tell(Event.LAUNCHED)

    async def _serve(self, engine: Engine) -> Finding:
        endpoint = engine.probes.endpoint
        capacity = await measure_capacity(self.spec, engine.probes)
        self.adapters = await engine.probes.adapters() or frozenset()
        since = time.monotonic()
        backend = self.backend = Backend(self.spec.id, endpoint, capacity)
        backend.replicas = max(endpoint.box.replicas, 1) if endpoint.box else 1
        self.as_last_seen = endpoint.spec
        self._pool.add(backend, asyncio.get_running_loop().time())
        self.has_served, self.is_down = True, False
        self._tell(Event.ANSWERED)
        failure, doubts = finding_for("killed", "The engine was stopped."), set()

        def doubt(reason: str, holds: bool) -> None:
            doubts.add(reason) if holds else doubts.discard(reason)
            self._tell(Event.MISSED_CHECK if doubts else Event.ANSWERED)

        kinds = HealthWatch, HangWatch, LoadWatch
        watches = [kind(engine, backend, self._site, doubt).run() for kind in kinds]
        try:
            await race(
                self._raise_interruption(), engine.watch(), *watches, self._follow_adapters(engine)
            )
        except Problem as problem:
            failure = failure if self._stopping else problem.finding
        finally:
            doubt("ended", True)
            self._pool.remove(backend)
            self.backend, self._last_served = None, time.monotonic()
            try:
                await asyncio.sleep(_TIME_TO_REPORT)
            finally:
                from_outside = engine.ended_from_outside(failure)
                failure = endpoint.inquest.close(failure, from_outside=from_outside)
        if time.monotonic() - since > _STABLE_SECONDS or backend.answered >= _STABLE_ANSWERS:
            self.crashes = 0
        return failure

    async def _follow_adapters(self, engine: Engine) -> None:
        while True:
            await asyncio.sleep(_ADAPTERS_INTERVAL * self._site.polling_stretch)
            listed = await engine.probes.adapters()
            self.adapters = self.adapters if listed is None else listed

    async def _raise_interruption(self) -> None:
        raise Problem(await self._interruptions.get())

    def _record(self, failure: Finding) -> None:
        if (path := self._site.log_of(self.spec.id)).exists():
            failure = msgspec.structs.replace(failure, log=str(path))
        self.last_failure, self.is_down = failure, True
        # Eight replicas with one fault, or one in a crash loop, get one explanation.
        key, now = (failure.cause, failure.message), time.monotonic()
        if now - self._site.explained.get(key, -_EXPLAIN_AGAIN_AFTER) < _EXPLAIN_AGAIN_AFTER:
            log.error("%s: %s, as above", self.spec.id, failure.cause)
        else:
            self._site.explained[key] = now
            log.error("%s: %s", self.spec.id, failure)

    def _tell(self, event: Event) -> None:
        before, self.state = self.state, TRANSITIONS[self.state][event]
        if self.state is before:
            return
        if self.backend:
            self.backend.ready = self.state is State.READY
        if self.state is State.FAILED:
            log.error("%s: failed, and is not restarted", self.spec.id)
        self._on_change()
