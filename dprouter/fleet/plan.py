"""From a config and the machine's GPUs to the list of replicas that should exist."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec

from dprouter.config import Config, ModelEntry
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.engine.choice import profile_for
from dprouter.engine.spec import ReplicaSpec
from dprouter.gpus.inventory import Gpu, Inventory
from dprouter.gpus.placement import Ask, PlacementError, Slot, place

KUBERNETES_CLIENT = "kubernetes_asyncio"


@dataclass(frozen=True)
class Plan:
    config: Config
    specs: list[ReplicaSpec]
    templates: list[ReplicaSpec]  # one for each entry with `discover`, to which a URL is added

    @functools.cached_property
    def pinned(self) -> frozenset[str]:
        """The cards that the config names, which no auto-placed replica may have."""
        return frozenset(g.uuid for s in self.specs if not s.slot.floating for g in s.slot.gpus)


def make_plan(
    config: Config, inventory: Inventory, unavailable: Collection[str] = ()
) -> tuple[Plan, list[Finding]]:
    """Return the plan, and warnings about it."""
    remarks = []
    try:
        slots = _place(config, inventory, unavailable)
    except Problem as problem:
        if problem.finding.cause not in config.waive:
            raise
        remarks.append(msgspec.structs.replace(problem.finding, severity="warning"))
        slots = _place(config, _as_configured(config, inventory), unavailable)
    if inventory.cpu_only and any(config.models[number].gpus == "free" for number in slots):
        message = "This machine has no NVIDIA GPU or driver, so the engines run on the CPU."
        fix = "Say `gpus: none` if that is meant. A container needs `docker run --gpus all`."
        remarks.append(Finding("cpu-fallback", message, fix, severity="warning"))

    counts: Counter[str] = Counter()

    def next_id(entry: ModelEntry) -> str:
        counts[stem := _id_stem(entry)] += 1
        return f"{stem}-{counts[stem] - 1}"

    plan: list[ReplicaSpec] = []
    templates = []
    for number, entry in enumerate(config.models):
        own_slots = slots.get(number, [])
        profile = profile_for(entry, on_gpu=any(s.gpus or s.floating for s in own_slots))
        if entry.discover and entry.discover.kubernetes and not find_spec(KUBERNETES_CLIENT):
            message = "needs a client library: pip install 'dprouter[kubernetes]'"
            raise config.mistake(("models", number, "discover"), message)
        if entry.gpu_memory_fraction and not (entry.command or profile.uses("memory_fraction")):
            message = f"{profile.name} can't be held to a share of a card's total memory"
            raise config.mistake(("models", number, "gpu_memory_fraction"), message)
        plan += [ReplicaSpec(next_id(entry), entry, profile, slot) for slot in own_slots]
        plan += [ReplicaSpec(next_id(entry), entry, profile, url=url) for url in entry.urls]
        templates += [ReplicaSpec(f"{_id_stem(entry)}-", entry, profile)] if entry.discover else []
    if waiting := [spec.id for spec in plan if spec.slot.waiting]:
        message = f"No GPU is free for {', '.join(waiting)}, which will wait for one."
        fix = "Free a card (see `nvidia-smi`), or ask for fewer `replicas`."
        remarks.append(Finding("gpu-memory-taken", message, fix, _in_use(inventory), "warning"))
    return Plan(config, plan, templates), remarks


def _id_stem(entry: ModelEntry) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(entry.name).name).strip("-.")[:64] or "model"


def _place(
    config: Config, inventory: Inventory, unavailable: Collection[str]
) -> dict[int, list[Slot]]:
    launched = [number for number, entry in enumerate(config.models) if not entry.is_remote]
    try:
        placed = place(inventory, [ask_of(config.models[n]) for n in launched], unavailable)
    except PlacementError as error:
        where = config.mistake(("models", launched[error.ask], error.key), error.message)
        raise Problem(Finding(error.cause, str(where), error.fix)) from None
    return dict(zip(launched, placed, strict=True))


def _as_configured(config: Config, inventory: Inventory) -> Inventory:
    """Take the config's word that the GPUs it numbers exist."""
    numbered = {n for e in config.models if isinstance(e.gpus, tuple) for n in e.gpus}
    unseen = {n for n in numbered if isinstance(n, int)} - {gpu.index for gpu in inventory.gpus}
    presumed = (Gpu(index, f"unverified-{index}") for index in sorted(unseen))
    return Inventory(gpus=(*inventory.gpus, *presumed), cpus=inventory.cpus)


def _in_use(inventory: Inventory) -> str:
    held = ((gpu, holder) for gpu in inventory.gpus for holder in gpu.holders or ())
    return ", ".join(f"pid {holder.pid} holds {gpu.label}" for gpu, holder in held)


def ask_of(entry: ModelEntry) -> Ask:
    return Ask(
        gpus=entry.gpus,
        groups=entry.gpu_groups,
        gpus_per_replica=entry.gpus_per_replica,
        replicas=entry.replicas,
        memory_fraction=entry.gpu_memory_fraction,
    )
