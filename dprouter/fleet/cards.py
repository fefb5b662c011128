"""Who has which GPU: this gateway's replicas, another dprouter, or nobody because it is broken."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence

import msgspec

from dprouter.diagnosis.catalog import finding_for
from dprouter.diagnosis.finding import Finding
from dprouter.fleet.plan import ReplicaSpec, ask_of
from dprouter.fleet.ports import claim
from dprouter.gpus.asks import Refusal
from dprouter.gpus.inventory import Gpu, Inventory, read_inventory
from dprouter.gpus.placement import Slot, place_one
from dprouter.gpus.selection import require_gpus

_LONGEST_POLL = 15.0


def claimed_elsewhere(gpus: Iterable[Gpu]) -> set[str]:
    """The UUIDs among `gpus` that some dprouter holds."""
    held = set()
    for gpu in gpus:
        if lock := claim(gpu.uuid):
            lock.close()
        else:
            held.add(gpu.uuid)
    return held


class Cards:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.named: set[str] = set()  # by the config, and so never free for a floating replica
        self._read_at = time.monotonic()
        self._reading = asyncio.Lock()
        self._users: dict[str, tuple[Slot, float]] = {}  # by replica: its cards, and its share
        self._claims: dict[str, socket.socket] = {}
        self._kept: dict[str, str] = {}  # by UUID, the replica that is about to come for it
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._freed = asyncio.Event()
        self.retired: dict[str, Finding] = {}

    async def refresh(self) -> Inventory:
        """Read the GPUs again. Callers that come together share one reading."""
        asked = time.monotonic()
        async with self._reading:
            if self._read_at < asked:
                began = time.monotonic()
                self.inventory = await read_inventory()
                self._read_at = began
        return self.inventory

    async def as_if_idle(self) -> tuple[Inventory, set[str]]:
        """What a new plan has to work with: the GPUs with our engines gone, and others' claims."""
        before, inventory = self.inventory, await self.refresh()
        inventory = before if inventory.error and not before.error else inventory
        gpus = tuple(
            msgspec.structs.replace(gpu, holders=(), memory_free=gpu.memory_total)
            if gpu.uuid in self._claims
            else gpu
            for gpu in inventory.gpus
        )
        foreign = claimed_elsewhere(gpu for gpu in gpus if gpu.uuid not in self._claims)
        return msgspec.structs.replace(inventory, gpus=gpus), foreign

    async def take(self, spec: ReplicaSpec) -> Slot:
        """Book the replica's cards. A floating one waits until some are free."""
        pause = 1.0
        while spec.slot.floating:
            self._freed.clear()
            inventory = await self.refresh()
            slot = self._free_slot(spec, inventory)
            if slot and self._book(spec, slot):
                self.stop_keeping(spec.id)
                return slot
            self.release(spec.id)  # another dprouter was quicker
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._freed.wait(), pause)
            pause = 0.5 if self._freed.is_set() else min(pause * 1.2, _LONGEST_POLL)
        self._book(spec, spec.slot)
        self.stop_keeping(spec.id)
        return spec.slot

    def keep_for(self, replica: str, gpus: Iterable[Gpu]) -> None:
        """Hold cards through a restart, or a replica that is waiting would take them."""
        self._kept |= {gpu.uuid: replica for gpu in gpus}

    def stop_keeping(self, replica: str) -> None:
        self._kept = {uuid: owner for uuid, owner in self._kept.items() if owner != replica}

    def release(self, replica: str) -> None:
        if self._users.pop(replica, None):
            in_use = {gpu.uuid for slot, _ in self._users.values() for gpu in slot.gpus}
            for uuid in self._claims.keys() - in_use:
                self._claims.pop(uuid).close()
            self._freed.set()

    def retire(self, gpus: Sequence[Gpu], failure: Finding) -> None:
        """Take cards out of service. If one of them is out already, the fault was that one's."""
        if not self.is_retired(gpus):
            self.retired |= {gpu.uuid: failure for gpu in gpus}

    def is_retired(self, gpus: Iterable[Gpu]) -> bool:
        return any(gpu.uuid in self.retired for gpu in gpus)

    def restore(self, own: Iterable[Gpu]) -> None:
        """An operator has asked for a restart: of a replica's own cards, and of any unnamed one."""
        for uuid in {gpu.uuid for gpu in own} | (self.retired.keys() - self.named):
            self.retired.pop(uuid, None)
        self._freed.set()

    @contextlib.asynccontextmanager
    async def turn(self, slot: Slot) -> AsyncIterator[None]:
        """Engines that share a card start in turn, or each would measure the other's memory."""
        async with contextlib.AsyncExitStack() as stack:
            for uuid in sorted(gpu.uuid for gpu in slot.gpus):
                await stack.enter_async_context(self._turns[uuid])
            yield

    async def inspect(self, spec: ReplicaSpec, slot: Slot) -> tuple[Slot, list[Finding]]:
        """Return the slot as it is now, and what is wrong with its cards."""
        if not slot.gpus:
            return slot, []
        inventory = await self.refresh()
        try:
            require_gpus(inventory)
        except Refusal as refusal:
            return slot, [Finding(refusal.cause, refusal.message, refusal.fix)]
        slot = msgspec.structs.replace(slot, gpus=tuple(_now(gpu, inventory) for gpu in slot.gpus))
        self._book(spec, slot)
        foreign = {gpu.uuid for gpu in slot.gpus} - self._claims.keys()
        retired = [self.retired[gpu.uuid] for gpu in slot.gpus if gpu.uuid in self.retired]
        return slot, retired or card_findings(spec, slot, foreign)

    def _free_slot(self, spec: ReplicaSpec, inventory: Inventory) -> Slot | None:
        unclaimed = (gpu for gpu in inventory.gpus if gpu.uuid not in self._claims)
        off_limits = self.named | self.retired.keys() | claimed_elsewhere(unclaimed)
        off_limits |= {uuid for uuid, owner in self._kept.items() if owner != spec.id}
        taken: defaultdict[str, float] = defaultdict(float, dict.fromkeys(off_limits, 1.0))
        for slot, share in self._users.values():
            for gpu in slot.gpus:
                taken[gpu.uuid] += share
        # The printed plan holds for as long as it can.
        planned = {gpu.uuid for gpu in spec.slot.gpus}
        others = {gpu.uuid: 1.0 for gpu in inventory.gpus if gpu.uuid not in planned}
        ask = ask_of(spec.entry)
        return place_one(inventory, ask, taken | others) or place_one(inventory, ask, taken)

    def _book(self, spec: ReplicaSpec, slot: Slot) -> bool:
        """Return whether every card is now claimed by this gateway."""
        self._users[spec.id] = (slot, ask_of(spec.entry).share)
        for gpu in slot.gpus:
            if gpu.uuid not in self._claims and (lock := claim(gpu.uuid)):
                self._claims[gpu.uuid] = lock
        return all(gpu.uuid in self._claims for gpu in slot.gpus)


def card_findings(spec: ReplicaSpec, slot: Slot, foreign: set[str]) -> list[Finding]:
    findings = []
    for gpu in slot.gpus:
        if gpu.uuid in foreign and spec.entry.gpu_memory_fraction is None:
            findings.append(
                Finding(
                    "gpu-memory-taken",
                    f"{gpu.label} belongs to another dprouter.",
                    "Stop that one, name other cards in `gpus`, or leave `gpus` out.",
                )
            )
        elif gpu.error and gpu.uuid not in foreign:
            findings.append(finding_for("gpu-hardware", f"{gpu.label} is unusable.", gpu.error))
    return findings


def lost_cards(inventory: Inventory, plan: Sequence[ReplicaSpec]) -> list[Finding]:
    """Warn of broken cards that the plan has steered around."""
    local = [spec for spec in plan if spec.group_size]
    planned = {gpu.uuid for spec in local for gpu in spec.slot.gpus}
    return [
        msgspec.structs.replace(
            finding_for("gpu-hardware", f"{gpu.label} is unusable, and left out.", gpu.error),
            severity="warning",
        )
        for gpu in inventory.gpus
        if local and gpu.error and gpu.uuid not in planned
    ]


def _now(gpu: Gpu, inventory: Inventory) -> Gpu:
    found = next((fresh for fresh in inventory.gpus if fresh.uuid == gpu.uuid), None)
    same_place = (fresh.error for fresh in inventory.gpus if fresh.index == gpu.index)
    return found or msgspec.structs.replace(gpu, error=next(same_place, None))
