"""The replicas that exist, moved toward the ones that the plan asks for."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.engines import Site
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.replica import Replica
from dprouter.fleet.states import State
from dprouter.routing.pool import Pool


class Fleet:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._changed = asyncio.Event()
        self.pools: dict[str, Pool[Endpoint]] = {}
        self.replicas: dict[str, Replica] = {}

    async def reconcile(self, plan: Sequence[ReplicaSpec]) -> None:
        wanted = {spec.id: spec for spec in plan}
        surplus = [r for id, r in self.replicas.items() if wanted.get(id) != r.spec]
        await asyncio.gather(*(replica.stop() for replica in surplus))
        for replica in surplus:
            del self.replicas[replica.spec.id]
        for spec in plan:
            if spec.id not in self.replicas:
                pool = self.pools.setdefault(spec.entry.name, Pool(spec.entry.policy))
                self.replicas[spec.id] = Replica(spec, pool, self._site, self._changed.set)
                self.replicas[spec.id].start()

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
        return all(r.state is State.FAILED for r in self.replicas.values())

    def why_unavailable(self, name: str) -> str:
        def describe(replica: Replica) -> str:
            after = f" after {replica.last_failure.cause}" if replica.last_failure else ""
            return f"{replica.spec.id} is {replica.state}{after}"

        return f"No replica of {name} is ready: {', '.join(map(describe, self.replicas_of(name)))}."

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
