"""From the replicas that exist to those of a new plan, as a list of steps. No I/O."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from dprouter.fleet.plan import ReplicaSpec, ask_of
from dprouter.fleet.replica import Replica
from dprouter.fleet.states import State


@dataclass
class Replacement:
    new: ReplicaSpec
    old: list[Replica]  # all that must stop first, and come back if `new` fails


@dataclass
class Changes:
    kept: dict[Replica, ReplicaSpec] = field(default_factory=dict)
    added: list[ReplicaSpec] = field(default_factory=list)  # at once
    replaced: list[Replacement] = field(default_factory=list)  # one at a time
    removed: list[Replica] = field(default_factory=list)


def compare(replicas: Sequence[Replica], plan: Sequence[ReplicaSpec], taken: set[str]) -> Changes:
    """Replicas keep their ids, so the plan's own are only suggestions, if not `taken`."""
    changes, named = Changes(), named_cards(plan)
    # Those that aren't serving go first: replacing them costs nothing.
    old = sorted(replicas, key=lambda replica: replica.state is State.READY)
    new: list[ReplicaSpec] = []
    for spec in plan:
        same = (r for r in old if r.spec.url == spec.url and r.spec.identity == spec.identity)
        stays = [r for r in same if not (r.spec.slot.floating and _cards(r) & named)]
        if replica := min(stays, key=lambda r: (not r.backend, r.spec.id), default=None):
            old.remove(replica)
            changes.kept[replica] = dataclasses.replace(spec, id=replica.spec.id)
        else:
            new.append(spec)

    for spec in new:
        leaving = _in_the_way(spec, old, list(changes.kept)) or _predecessor(spec, old, plan)
        old = [replica for replica in old if replica not in leaving]
        inherited = (r.spec.id for r in leaving if r.spec.entry.name == spec.entry.name)
        spec = dataclasses.replace(spec, id=next(inherited, None) or _unused_id(spec.id, taken))
        taken.add(spec.id)
        # Its cards may be ones that an earlier step frees.
        freed = {uuid for step in changes.replaced for r in step.old for uuid in _cards(r)}
        if leaving or freed & named_cards([spec]):
            changes.replaced.append(Replacement(spec, leaving))
        else:
            changes.added.append(spec)
    changes.removed = old
    return changes


def named_cards(plan: Sequence[ReplicaSpec]) -> set[str]:
    return {gpu.uuid for spec in plan if not spec.slot.floating for gpu in spec.slot.gpus}


def _cards(replica: Replica) -> set[str]:
    return {gpu.uuid for gpu in replica.gpus}


def _in_the_way(spec: ReplicaSpec, old: list[Replica], kept: list[Replica]) -> list[Replica]:
    """The fewest of the old replicas on the spec's cards that must go, for it to fit."""
    cards = named_cards([spec])
    neighbours = [replica for replica in old if _cards(replica) & cards]
    neighbours.sort(key=lambda replica: replica.spec.entry.name != spec.entry.name)
    for count in range(1, len(neighbours)):
        staying = [*neighbours[count:], *(r for r in kept if _cards(r) & cards)]
        if ask_of(spec.entry).share + sum(ask_of(r.spec.entry).share for r in staying) <= 1.001:
            return neighbours[:count]
    return neighbours


def _predecessor(
    spec: ReplicaSpec, old: list[Replica], plan: Sequence[ReplicaSpec]
) -> list[Replica]:
    """An old replica of the same pool or else of one that goes: it may have been renamed."""
    if spec.url:
        return []
    names, named = {other.entry.name for other in plan}, named_cards(plan)
    # One on a card that the plan names is left for the replica that needs it gone.
    local = [r for r in old if not r.spec.url and not _cards(r) & named]
    same_pool = [r for r in local if r.spec.entry.name == spec.entry.name]
    free_to_go = same_pool or [r for r in local if r.spec.entry.name not in names]
    needs_cards = spec.group_size if spec.slot.floating else 1
    chosen: list[Replica] = []
    for replica in free_to_go:
        if sum(max(r.spec.group_size, 1) for r in chosen) < needs_cards:
            chosen.append(replica)
    return chosen


def _unused_id(suggested: str, taken: set[str]) -> str:
    stem = suggested.rpartition("-")[0]
    ids = itertools.chain([suggested], (f"{stem}-{number}" for number in itertools.count()))
    return next(id for id in ids if id not in taken)
