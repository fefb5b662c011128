"""The two kinds of engine behind a replica: one that we launch, and one that is only a URL."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from dprouter.config import Timeouts
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.launch import make_launch
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.ports import port_block
from dprouter.fleet.probes import Health, Probes
from dprouter.fleet.process import EngineProcess, running
from dprouter.fleet.racing import race
from dprouter.fleet.startup import until_warm, watch_progress
from dprouter.fleet.weights import Weights

log = logging.getLogger("dprouter")


@dataclass
class Site:
    """What all the replicas of one gateway share."""

    state_dir: Path
    timeouts: Timeouts
    client: httpx.AsyncClient
    weights: Weights

    def log_of(self, replica: str) -> Path:
        return self.state_dir / "logs" / f"{replica}.log"


class RemoteEngine:
    pid = None

    def __init__(self, spec: ReplicaSpec, site: Site) -> None:
        assert spec.url is not None
        self._spec = spec
        name = spec.entry.name
        endpoint = Endpoint(spec.url, spec.profile.wire, name=name, model=name)
        self.probes = Probes(site.client, endpoint)

    async def start(self) -> None:
        if await self.probes.health() is not Health.WELL:
            log.warning("%s: waiting: %s", self._spec.id, self.probes.last_answer)
            while await self.probes.health() is not Health.WELL:
                await asyncio.sleep(1)
        listed, entry = await self.probes.listed_models(), self._spec.entry
        known_as = next((name for name in (entry.name, entry.model) if name in listed), None)
        only_one = listed[0] if len(listed) == 1 else None
        self.probes.endpoint.model = known_as or only_one or entry.model or entry.name
        await until_warm(self.probes)

    async def watch(self) -> None:
        await asyncio.Future()

    async def stop(self) -> None:
        """It isn't ours to stop."""


class LocalEngine:
    def __init__(
        self, spec: ReplicaSpec, site: Site, process: EngineProcess, endpoint: Endpoint
    ) -> None:
        self._spec = spec
        self._site = site
        self._process = process
        self.probes = Probes(site.client, endpoint)

    @property
    def pid(self) -> int | None:
        return self._process.pid

    async def start(self) -> None:
        patience = self._site.timeouts.start
        await race(
            self.watch(),
            until_warm(self.probes),
            watch_progress(self._spec.id, self._process, self.probes, patience),
        )

    async def watch(self) -> None:
        """Raise when the process exits, as it never should."""
        status = await asyncio.shield(self._process.exit)
        if error := self._process.launch_error:
            raise Problem(Finding("engine-missing", error, self._spec.profile.install))
        how = signal.strsignal(-status) if status < 0 else f"exit code {status}"
        last_line = self._process.transcript.since().strip().rpartition("\n")[2]
        cause = "killed" if status == -signal.SIGKILL else "engine-crash"
        raise Problem(Finding(cause, f"The engine ended: {how}.", "", evidence=last_line))

    async def stop(self) -> None:
        self._process.terminate()
        await asyncio.shield(self._process.exit)


Engine = LocalEngine | RemoteEngine


@contextlib.asynccontextmanager
async def open_engine(spec: ReplicaSpec, site: Site) -> AsyncIterator[Engine]:
    if spec.url:
        yield RemoteEngine(spec, site)
        return
    if spec.slot.waiting:
        await asyncio.Future()
    model = await site.weights.locate(spec)
    with port_block() as port:
        cache_dir = site.state_dir / "cache" / spec.id
        launch = make_launch(spec, model=model, port=port, cache_dir=cache_dir)
        url, name = f"http://127.0.0.1:{port}", spec.entry.name
        endpoint = Endpoint(url, spec.profile.wire, name=name, model=launch.served_model)
        async with running(launch, site.log_of(spec.id)) as process:
            yield LocalEngine(spec, site, process, endpoint)
