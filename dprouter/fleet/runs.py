"""Takes a replica from nothing to an engine that is ready."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Callable

from dprouter.diagnosis.finding import Finding
from dprouter.fleet.local import LocalEngine, check_room, launched, prepare
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.remote import RemoteEngine
from dprouter.fleet.site import Site

log = logging.getLogger("dprouter")

Engine = LocalEngine | RemoteEngine

_TIME_TO_FREE_MEMORY = 10.0


@contextlib.asynccontextmanager
async def ready_engine(
    spec: ReplicaSpec,
    site: Site,
    *,
    is_restart: bool,
    on_launch: Callable[[Engine], None],
    on_obstacle: Callable[[Finding], None],
) -> AsyncIterator[Engine]:
    engine: Engine
    if spec.url:
        on_launch(engine := RemoteEngine(spec))
        await engine.start()
        yield engine
        return

    model = await prepare(spec, site)
    async with contextlib.AsyncExitStack() as stack:
        if spec.slot.floating:
            stack.callback(site.cards.release, spec.id)
        placed = dataclasses.replace(spec, slot=await site.cards.take(spec))
        if placed.where != spec.where:
            log.info("%s: takes %s", spec.id, placed.where)
        async with site.cards.turn(placed.slot):
            placed = await _until_there_is_room(placed, site, model, is_restart, on_obstacle)
            on_launch(engine := await stack.enter_async_context(launched(placed, site, model)))
            await engine.start()
        yield engine


async def _until_there_is_room(
    spec: ReplicaSpec,
    site: Site,
    model: str,
    is_restart: bool,
    on_obstacle: Callable[[Finding], None],
) -> ReplicaSpec:
    """A dead engine's memory takes a while to come back, so a restart waits for it."""
    began, told = time.monotonic(), False
    while True:
        spec, findings = await check_room(spec, site, model)
        errors = [finding for finding in findings if finding.severity == "error"]
        if not (is_restart and errors and errors[0].cause == "gpu-memory-taken"):
            site.preflight.enforce(findings)
            return spec
        waited = time.monotonic() - began
        if waited > _TIME_TO_FREE_MEMORY and not told:
            on_obstacle(errors[0])
            told = True
        await asyncio.sleep(min(0.5 + waited / 10, 15))
