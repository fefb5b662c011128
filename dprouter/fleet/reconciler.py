"""The one loop that moves the fleet toward a plan: at start-up, on reload and on discovery."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dprouter.config import Config
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.discovery import Discovery
from dprouter.fleet.fleet import Fleet
from dprouter.fleet.local import prepare
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.racing import race
from dprouter.fleet.replica import Replica
from dprouter.fleet.rollout import Changes, Replacement, compare, named_cards
from dprouter.fleet.states import State

log = logging.getLogger("dprouter")


@dataclass
class Progress:
    """Plans are numbered as they come."""

    wanted: int = 0
    finished: int = 0
    failure: Finding | None = None  # what stopped the last one


class Reconciler:
    def __init__(self, fleet: Fleet) -> None:
        self.progress = Progress()
        self.discovery = Discovery(self._apply_discovered)
        self._fleet = fleet
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._plan: Sequence[ReplicaSpec] = ()
        self._has_news = asyncio.Event()

    def want(self, config: Config, plan: Sequence[ReplicaSpec]) -> int:
        """Settings apply at once. A rollout that is under way finishes its step first."""
        self._fleet.configure(config)
        self.discovery.follow(config)
        self._plan = plan
        self.progress.wanted += 1
        self._has_news.set()
        return self.progress.wanted

    async def run(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            number, failure = self.progress.wanted, None
            try:
                await self._move_to(self._plan)
            except Problem as problem:
                failure = problem.finding
                log.error("The rollout has stopped, and the old replicas stay: %s", failure)
            self._fleet.site.cards.named = named_cards(
                [r.spec for r in self._fleet.replicas.values()]
            )
            if not self._has_news.is_set():
                self.progress.finished, self.progress.failure = number, failure

    def _apply_discovered(self, specs: Sequence[ReplicaSpec]) -> None:
        """URLs only come and go, so they need not wait for a rollout."""
        # Ids are not used again, or one pod's metrics and stored responses would pass to another.
        known = {replica.spec.url: replica.spec.id for replica in self._fleet.staying}
        numbered = [
            replace(spec, id=known.get(spec.url) or f"{spec.id}{next(self._numbers[spec.id])}")
            for spec in specs
        ]
        changes = self._compare(numbered, discovered=True)
        self._keep_and_add(changes)
        for replica in changes.removed:
            self._fleet.retire(replica)

    def _compare(self, plan: Sequence[ReplicaSpec], *, discovered: bool) -> Changes:
        present = [r for r in self._fleet.staying if bool(r.spec.entry.discover) is discovered]
        return compare(present, plan, taken=set(self._fleet.replicas))

    def _keep_and_add(self, changes: Changes) -> None:
        fleet = self._fleet
        for replica, spec in changes.kept.items():
            replica.update(spec)
            if replica.state is State.FAILED and not fleet.site.cards.is_retired(replica.last_gpus):
                fleet.order(replica, restart=True)
        for spec in changes.added:
            if spec.entry.discover:
                log.info("%s: found at %s", spec.id, spec.url)
            fleet.add(spec).start()

    async def _move_to(self, plan: Sequence[ReplicaSpec]) -> None:
        fleet = self._fleet
        wanted = named_cards(plan)
        await fleet.until(lambda: wanted.isdisjoint(g.uuid for r in fleet.leaving for g in r.gpus))
        changes = self._compare(plan, discovered=False)
        fleet.site.cards.named |= wanted
        fleet.site.preflight.expect(changes.added)
        self._keep_and_add(changes)

        # A pool that is being replaced keeps its surplus until the new version has proved itself.
        changing = {r.spec.entry.name for step in changes.replaced for r in step.old}
        for replica in changes.removed:
            if replica.spec.entry.name not in changing:
                fleet.retire(replica)
        for step in changes.replaced:
            if self._has_news.is_set():
                return
            await self._replace(step)
        for replica in () if self._has_news.is_set() else changes.removed:
            fleet.retire(replica)

    async def _replace(self, step: Replacement) -> None:
        fleet = self._fleet
        # A download or a plain mistake should cost no capacity.
        await race(prepare(step.new, fleet.site), self._has_news.wait())
        if self._has_news.is_set():
            return
        cards = [gpu for replica in step.old for gpu in replica.gpus]
        fleet.site.cards.keep_for(step.new.id, cards)
        log.info(
            "%s: replacing %s", step.new.id, ", ".join(r.spec.id for r in step.old) or "nothing"
        )
        had_to_wait = any(replica.state is State.WAITING for replica in step.old)
        with fleet.changing([step.new, *(replica.spec for replica in step.old)]):
            await asyncio.gather(*map(fleet.take_out, step.old))
            new = fleet.add(step.new, succeeding=step.old)
            new.start()
            try:
                if not (had_to_wait and step.new.slot.floating):
                    await self._until_ready(new)
            except Problem as problem:
                fleet.site.cards.keep_for(new.spec.id, cards)
                await fleet.take_out(new)
                for replica in step.old:
                    back = fleet.add(replica.spec, succeeding=[replica])
                    fleet.site.cards.keep_for(back.spec.id, replica.last_gpus)
                    back.last_failure = problem.finding
                    back.start()
                raise
            finally:
                fleet.drop(*step.old, new)

    async def _until_ready(self, replica: Replica) -> None:
        while replica.backend is None:
            if replica.crashes or not replica.is_coming:
                raise Problem(replica.last_failure or _no_room(replica))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._fleet.changed(), 1)


def _no_room(replica: Replica) -> Finding:
    message = f"{replica.spec.id} is {replica.state}, and did not get to start."
    return Finding("gpu-memory-taken", message, "See what holds its GPUs with `nvidia-smi`.")
