"""From a config and the machine's GPUs to the list of replicas that should exist."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import msgspec

from dprouter.config import Config, ModelEntry
from dprouter.diagnosis.checks.flags import flag_value
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.choice import profile_for
from dprouter.fleet.profile import Profile
from dprouter.gpus.inventory import Gpu, Inventory
from dprouter.gpus.placement import Ask, PlacementError, Slot, place

KUBERNETES_CLIENT = "kubernetes_asyncio"
# Keys that say how many replicas there are and how they are used, not what each one runs.
_LIVE_KEYS = {
    "gpus",
    "gpu_groups",
    "replicas",
    "urls",
    "discover",
    "aliases",
    "policy",
    "max_concurrency",
}


@dataclass(frozen=True)
class ReplicaSpec:
    id: str
    entry: ModelEntry
    profile: Profile
    slot: Slot = field(default_factory=Slot)
    url: str | None = None  # of an engine that something else runs

    @property
    def program(self) -> str:
        entry = self.entry
        return entry.command[0] if entry.command else entry.executable or self.profile.program

    @functools.cached_property
    def identity(self) -> object:
        """Equal for two specs if one's engine can serve for the other without a restart."""
        entry = {name: value for name, value in self.entry if name not in _LIVE_KEYS}
        cards = "any" if self.slot.floating else [gpu.uuid for gpu in self.slot.gpus]
        return entry, self.profile, cards, self.url

    @functools.cached_property
    def weights(self) -> tuple[str, str | None]:
        """Equal for replicas that can continue each other's answers."""
        return self.entry.model or self.entry.name, self.revision

    @property
    def revision(self) -> str | None:
        return flag_value(self.entry.args, "--revision")

    @property
    def group_size(self) -> int:
        """How many GPUs it runs on, or will once some are free."""
        return self.entry.gpus_per_replica if self.slot.waiting else len(self.slot.gpus)

    @property
    def where(self) -> str:
        if self.url:
            return self.url
        if self.slot.gpus:
            return " + ".join(gpu.label for gpu in self.slot.gpus)
        return "the next free GPU" if self.slot.floating else f"CPU x{len(self.slot.cpus)}"


def make_plan(
    config: Config, inventory: Inventory, unavailable: Collection[str] = ()
) -> tuple[list[ReplicaSpec], list[Finding]]:
    """Return the replicas, and warnings about them."""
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
    if waiting := [spec.id for spec in plan if spec.slot.waiting]:
        message = f"No GPU is free for {', '.join(waiting)}, which will wait for one."
        fix = "Free a card (see `nvidia-smi`), or ask for fewer `replicas`."
        remarks.append(Finding("gpu-memory-taken", message, fix, _in_use(inventory), "warning"))
    return plan, remarks


def remote_specs(entry: ModelEntry, urls: Sequence[str]) -> list[ReplicaSpec]:
    """For discovered URLs. The reconciler adds a number to each id."""
    profile = profile_for(entry, on_gpu=False)
    return [ReplicaSpec(f"{_id_stem(entry)}-", entry, profile, url=url) for url in urls]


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
