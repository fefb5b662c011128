"""The GPU allocator: where a replica fits, given who holds how much of each card. No I/O.

It keeps no books of its own. What is booked is what the replicas' slots add up to.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from dprouter.diagnosis.finding import Finding
from dprouter.fleet.plan import ask_of
from dprouter.fleet.replica import Replica
from dprouter.gpus.inventory import Gpu, Inventory
from dprouter.gpus.placement import Slot, fits, place_one


@dataclass
class Machine:
    inventory: Inventory  # the last one that could be read
    read_at: float = -math.inf  # when that reading began
    foreign: set[str] = field(default_factory=set)  # the cards of other dprouters, by UUID
    cordoned: dict[str, Finding] = field(default_factory=dict)  # broken ones, and why

    def fault_among(self, gpus: Iterable[Gpu]) -> Finding | None:
        return next((self.cordoned[gpu.uuid] for gpu in gpus if gpu.uuid in self.cordoned), None)


def uuids(gpus: Iterable[Gpu]) -> set[str]:
    return {gpu.uuid for gpu in gpus}


def booked(replicas: Iterable[Replica]) -> defaultdict[str, float]:
    """The share of each card that they hold, by UUID."""
    shares: defaultdict[str, float] = defaultdict(float)
    for replica in replicas:
        for gpu in replica.slot.gpus if replica.slot else ():
            shares[gpu.uuid] += ask_of(replica.spec.entry).share
    return shares


def find_slot(
    replica: Replica,
    everyone: Sequence[Replica],
    machine: Machine,
    pinned: Collection[str],
    without: Collection[Replica] = (),
) -> Slot | None:
    """Where it could start, once those in `without` had gone."""
    spec, ask = replica.spec, ask_of(replica.spec.entry)
    others = [other for other in everyone if other is not replica and other not in without]
    taken = booked(others)
    if not spec.slot.floating:
        return spec.slot if all(fits(taken[g.uuid] + ask.share) for g in spec.slot.gpus) else None

    for other in others:
        for gpu in other.reserved:
            taken[gpu.uuid] += ask_of(other.spec.entry).share
    taken |= dict.fromkeys({*pinned, *machine.cordoned, *machine.foreign}, 1.0)
    inventory = as_if_idle(machine.inventory, booked(without).keys())
    # Its own cards and the printed plan hold for as long as they can.
    for preferred in (replica.reserved, spec.slot.gpus, inventory.gpus):
        rest = dict.fromkeys(uuids(inventory.gpus) - uuids(preferred), 1.0)
        if slot := place_one(inventory, ask, taken | rest):
            return slot
    return None


def as_if_idle(inventory: Inventory, ours: Collection[str]) -> Inventory:
    """The GPUs as they would be with our engines gone from those cards."""
    gpus = tuple(
        msgspec.structs.replace(gpu, holders=(), memory_free=gpu.memory_total)
        if gpu.uuid in ours
        else gpu
        for gpu in inventory.gpus
    )
    return msgspec.structs.replace(inventory, gpus=gpus)
