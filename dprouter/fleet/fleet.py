"""The replicas that exist, and the pools that they serve in."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from dprouter.config import Config
from dprouter.diagnosis.catalog import Reaction, finding_for, xid_reaction
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.replica import PATIENCE, Replica
from dprouter.fleet.site import Site
from dprouter.fleet.states import State
from dprouter.gpus.events import Xid
from dprouter.routing.policies import POLICIES
from dprouter.routing.pool import Pool

log = logging.getLogger("dprouter")


class Fleet:
    def __init__(self, config: Config, site: Site) -> None:
        self.site = site
        self.pools: dict[str, Pool[Endpoint]] = {}
        self.replicas: dict[str, Replica] = {}
        self._changed = asyncio.Event()
        self._orders: set[asyncio.Task[None]] = set()
        self._leaving: set[Replica] = set()
        self._coming_back: list[ReplicaSpec] = []
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.config = config
        self.site.timeouts = config.timeouts
        self.site.preflight.waive = config.waive
        for entry in config.models:
            self.pools.setdefault(entry.name, Pool()).policy = POLICIES[entry.policy]
        self._drop_empty_pools()

    def add(self, spec: ReplicaSpec, succeeding: Sequence[Replica] = ()) -> Replica:
        pool = self.pools.setdefault(spec.entry.name, Pool(POLICIES[spec.entry.policy]))
        replica = self.replicas[spec.id] = Replica(spec, pool, self.site, self._note_change)
        self.site.replica_count = len(self.replicas)
        replica.follows_another = bool(succeeding)
        replica.restarts = sum((r.restarts for r in succeeding if r.spec.id == spec.id), Counter())
        return replica

    async def take_out(self, replica: Replica) -> None:
        """Drain and stop a replica for good. It stays in the status until it is dropped."""
        self._leaving.add(replica)
        replica.stop_admitting()
        async with replica.control:
            await replica.drain()

    def drop(self, *replicas: Replica) -> None:
        """Forget those of the replicas that have been taken out."""
        for replica in self._leaving.intersection(replicas):
            self._leaving.remove(replica)
            if self.replicas.get(replica.spec.id) is replica:
                del self.replicas[replica.spec.id]
                self.site.cards.stop_keeping(replica.spec.id)
        self.site.replica_count = len(self.replicas)
        self._drop_empty_pools()
        self._note_change()

    def retire(self, replica: Replica) -> None:
        async def carry_out() -> None:
            # Whatever took a discovered replica away is likely to bring another.
            is_replaceable = bool(replica.spec.entry.discover)
            with self.changing([replica.as_last_seen] if is_replaceable else []):
                await self.take_out(replica)
                self.drop(replica)
                await asyncio.sleep(PATIENCE if is_replaceable else 0)

        if self._is_current(replica):
            log.info("%s: leaving", replica.spec.id)
            self._leaving.add(replica)
            self._in_background(carry_out())

    def order(self, replica: Replica, *, restart: bool) -> None:
        """Drain a replica, and perhaps start it again. Orders are carried out in turn."""

        async def carry_out() -> None:
            with self.changing([replica.spec] if restart else []):
                async with replica.control:
                    if restart:
                        self.site.cards.keep_for(replica.spec.id, replica.gpus)
                    await replica.drain()
                    if restart and self._is_current(replica):
                        self.site.cards.restore(replica.last_gpus)
                        self.site.preflight.expect([])
                        replica.restarts["requested"] += 1
                        replica.start()

        log.info("%s: %s", replica.spec.id, "restarting" if restart else "draining")
        self._in_background(carry_out())

    @contextlib.contextmanager
    def changing(self, specs: Sequence[ReplicaSpec]) -> Iterator[None]:
        """Let requests wait for replicas that are stopped only to come back."""
        self._coming_back += specs
        try:
            yield
        finally:
            for spec in specs:
                self._coming_back.remove(spec)
            self._note_change()

    async def stop(self) -> None:
        for order in self._orders:
            order.cancel()
        await asyncio.gather(*(replica.stop() for replica in self.replicas.values()))

    def on_xid(self, event: Xid) -> None:
        reaction = xid_reaction(event.xid)
        hit = [g for g in self.site.cards.inventory.gpus if event.uuid in (g.uuid, g.mig_parent)]
        if reaction is None or not hit:
            return
        fatal = reaction is Reaction.RETIRE_GPU
        failure = finding_for(
            "gpu-hardware" if fatal else "engine-crash",
            f"The driver reported Xid {event.xid} on GPU {hit[0].index}.",
            f"Xid {event.xid} on {event.uuid}",
        )
        if fatal:
            log.error("GPU %d is out of service after Xid %d", hit[0].index, event.xid)
            self.site.cards.retire(hit, failure)
        for replica in self.replicas.values():
            # One MIG instance's fault is no reason to restart its neighbours.
            uuids = {g.uuid for g in replica.gpus} | {g.mig_parent for g in replica.gpus if fatal}
            if event.uuid in uuids:
                replica.interrupt(failure)

    def replicas_of(self, name: str) -> list[Replica]:
        return [r for r in self.replicas.values() if r.spec.entry.name == name]

    @property
    def leaving(self) -> list[Replica]:
        return list(self._leaving)

    @property
    def staying(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica not in self._leaving]

    @property
    def can_serve(self) -> bool:
        return any(r.state is State.READY for r in self.replicas.values())

    @property
    def is_settled(self) -> bool:
        return all(r.state is not State.STARTING for r in self.replicas.values())

    @property
    def is_hopeless(self) -> bool:
        """Whether nothing can ever start. A card that broke in service may yet be reset."""
        replicas = self.replicas.values()
        awaits_reset = self.site.cards.retired and any(r.has_served for r in replicas)
        all_failed = bool(replicas) and all(r.state is State.FAILED for r in replicas)
        return all_failed and not (awaits_reset or self._coming_back)

    def expects_to_serve(
        self, name: str, accepts: Callable[[ReplicaSpec], bool] | None = None
    ) -> bool:
        """Whether requests should wait. Before the first start they don't: it can take an hour."""
        if name not in self.pools or not self.pools[name].has_served:
            return False
        coming = [r.as_last_seen for r in self.replicas.values() if r.is_coming] + self._coming_back
        return any(s.entry.name == name and (accepts is None or accepts(s)) for s in coming)

    def why_unavailable(self, name: str) -> str:
        def describe(replica: Replica) -> str:
            after = f" after {replica.last_failure.cause}" if replica.last_failure else ""
            return f"{replica.spec.id} is {replica.state}{after}"

        reasons = ", ".join(map(describe, self.replicas_of(name)[:16])) or "it has none"
        return f"No replica of {name} is ready: {reasons}."

    async def changed(self) -> None:
        await self._changed.wait()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.changed()

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _is_current(self, replica: Replica) -> bool:
        return self.replicas.get(replica.spec.id) is replica and replica not in self._leaving

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._orders.add(task := asyncio.create_task(work))
        task.add_done_callback(self._orders.discard)

    def _drop_empty_pools(self) -> None:
        in_use = {entry.name for entry in self.config.models}
        in_use |= {replica.spec.entry.name for replica in self.replicas.values()}
        for name in self.pools.keys() - in_use:
            del self.pools[name]
