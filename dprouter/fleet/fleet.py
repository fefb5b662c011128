"""The replicas that exist, moved toward the ones that the plan asks for."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence

from dprouter.config import Config
from dprouter.diagnosis.catalog import Reaction, finding_for, xid_reaction
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.replica import Replica
from dprouter.fleet.site import Site
from dprouter.fleet.states import State
from dprouter.gpus.events import Xid
from dprouter.routing.policies import POLICIES
from dprouter.routing.pool import Pool

log = logging.getLogger("dprouter")


class Fleet:
    def __init__(self, config: Config, site: Site) -> None:
        self.config = config
        self.site = site
        self.pools: dict[str, Pool[Endpoint]] = {}
        self.replicas: dict[str, Replica] = {}
        self._changed = asyncio.Event()
        self._orders: dict[str, asyncio.Task[None]] = {}

    def reconcile(self, config: Config, plan: Sequence[ReplicaSpec]) -> None:
        self.site.timeouts = config.timeouts
        self.site.preflight.waive = config.waive
        self.site.preflight.expect(plan)
        self.site.cards.named = {g.uuid for s in plan if not s.slot.floating for g in s.slot.gpus}
        for spec in plan:
            pool = self.pools.setdefault(spec.entry.name, Pool(POLICIES[spec.entry.policy]))
            self.replicas[spec.id] = Replica(spec, pool, self.site, self._changed.set)
            self.replicas[spec.id].start()

    async def stop(self) -> None:
        for order in self._orders.values():
            order.cancel()
        await asyncio.gather(*(replica.stop() for replica in self.replicas.values()))

    def order(self, replica: Replica, *, restart: bool) -> None:
        """Drain a replica, and perhaps start it again. Orders are carried out in turn."""
        earlier = self._orders.get(replica.spec.id)

        async def carry_out() -> None:
            if earlier:
                await earlier
            await replica.drain()
            if restart:
                self.site.cards.restore(replica.last_gpus)
                self.site.preflight.expect([])
                replica.restarts["requested"] += 1
                replica.start()

        log.info("%s: %s, as asked", replica.spec.id, "restarting" if restart else "draining")
        replica.stop_admitting()
        self._orders[replica.spec.id] = asyncio.create_task(
            carry_out(), name="restart" if restart else "drain"
        )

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
        return all(r.state is State.FAILED for r in replicas) and not awaits_reset

    def expects_to_serve(self, name: str) -> bool:
        """Whether requests should wait. Before the first start they don't: it can take an hour."""
        pool = self.pools.get(name)
        return bool(pool and pool.has_served) and any(
            replica.is_coming or self._is_being_restarted(replica)
            for replica in self.replicas_of(name)
        )

    def _is_being_restarted(self, replica: Replica) -> bool:
        order = self._orders.get(replica.spec.id)
        return order is not None and not order.done() and order.get_name() == "restart"

    def why_unavailable(self, name: str) -> str:
        def describe(replica: Replica) -> str:
            after = f" after {replica.last_failure.cause}" if replica.last_failure else ""
            return f"{replica.spec.id} is {replica.state}{after}"

        return f"No replica of {name} is ready: {', '.join(map(describe, self.replicas_of(name)))}."

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
