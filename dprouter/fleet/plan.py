"""From a config and the machine's GPUs to the list of replicas that should exist."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dprouter.config import Config, ModelEntry
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.profile import Profile, load_profile, shipped_profiles
from dprouter.gpus.inventory import Inventory
from dprouter.gpus.placement import Ask, PlacementError, Slot, place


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

    @property
    def where(self) -> str:
        if self.url:
            return self.url
        if self.slot.gpus:
            return " + ".join(gpu.label for gpu in self.slot.gpus)
        return "the next free GPU" if self.slot.floating else f"CPU x{len(self.slot.cpus)}"


def make_plan(config: Config, inventory: Inventory) -> list[ReplicaSpec]:
    launched = [number for number, entry in enumerate(config.models) if not entry.urls]
    try:
        placed = place(inventory, [ask_of(config.models[number]) for number in launched])
    except PlacementError as error:
        where = config.mistake(("models", launched[error.ask], error.key), error.message)
        raise Problem(Finding(error.cause, str(where), error.fix)) from None
    slots = dict(zip(launched, placed, strict=True))

    counts: Counter[str] = Counter()

    def next_id(entry: ModelEntry) -> str:
        stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(entry.name).name).strip("-.")[:64] or "model"
        counts[stem] += 1
        return f"{stem}-{counts[stem] - 1}"

    plan: list[ReplicaSpec] = []
    for number, entry in enumerate(config.models):
        own_slots = slots.get(number, [])
        profile = _profile_for(entry, on_gpu=any(s.gpus or s.floating for s in own_slots))
        plan += [ReplicaSpec(next_id(entry), entry, profile, slot) for slot in own_slots]
        plan += [ReplicaSpec(next_id(entry), entry, profile, url=url) for url in entry.urls]
    return plan


def ask_of(entry: ModelEntry) -> Ask:
    return Ask(
        gpus=entry.gpus,
        groups=entry.gpu_groups,
        gpus_per_replica=entry.gpus_per_replica,
        replicas=entry.replicas,
    )


def find_program(name: str, entry: ModelEntry) -> str | None:
    """Look on the PATH, then beside dprouter, whose virtualenv need not be activated."""
    path = entry.env.get("PATH", os.environ.get("PATH", os.defpath))
    found = shutil.which(name, path=os.pathsep.join([path, str(Path(sys.executable).parent)]))
    return found and os.path.abspath(found)


def _profile_for(entry: ModelEntry, *, on_gpu: bool) -> Profile:
    if entry.engine != "auto":
        return load_profile(entry.engine)
    profiles = shipped_profiles().values()
    if entry.command or entry.urls:
        program = Path(entry.command[0]).name if entry.command else None
        return next((p for p in profiles if p.program == program), Profile.generic())
    for profile in profiles:
        if entry.executable and Path(entry.executable).name == profile.program:
            return profile

    is_gguf = re.search(r"\.gguf$|[-_]gguf(:|$)", entry.model or "", re.IGNORECASE)
    weights, device = "gguf" if is_gguf else "safetensors", "gpu" if on_gpu else "cpu"
    fitting = [p for p in profiles if p.weights == weights and device in p.rank]
    return min(fitting, key=lambda p: (not find_program(p.program, entry), p.rank[device]))
