"""What is known about each cause, read from signatures.yaml."""

from __future__ import annotations

import enum
from functools import cache
from pathlib import Path

import msgspec
from ruamel.yaml import YAML

from dprouter.causes import Cause
from dprouter.diagnosis.finding import Finding


class Reaction(enum.Enum):
    RESTART = "restart"
    GIVE_UP = "give-up"  # a fault in the configuration, which no retry can help
    RETIRE_GPU = "retire-gpu"


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    message: str
    fix: str
    reaction: Reaction
    at_start: bool = False
    on_gpu: bool = False
    says: tuple[str, ...] = ()
    suggests: tuple[str, ...] = ()
    warns: tuple[str, ...] = ()


class Catalog(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    causes: dict[Cause, Entry]
    harmless: tuple[str, ...]
    came_up: tuple[str, ...]
    idling: tuple[str, ...]
    reading: tuple[str, ...]
    nccl_starts: str
    wrappers: tuple[str, ...]
    xid_phrase: str
    xids: dict[Cause, tuple[int, ...]]


@cache
def catalog() -> Catalog:
    path = Path(__file__).with_name("signatures.yaml")
    return msgspec.convert(YAML(typ="safe").load(path), Catalog)


def entry_for(cause: str) -> Entry:
    """A name that the catalog lacks is treated as `unknown`."""
    causes = catalog().causes
    return next((entry for name, entry in causes.items() if name == cause), causes["unknown"])


def reaction_to(cause: str) -> Reaction:
    return entry_for(cause).reaction


def finding_for(cause: str, message: str | None = None, evidence: str = "") -> Finding:
    entry = entry_for(cause)
    return Finding(cause, message or entry.message, entry.fix, evidence)


def xid_reaction(xid: int) -> Reaction | None:
    """What follows an Xid event of the driver's; None for one that can be ignored."""
    return next((reaction_to(cause) for cause, xids in catalog().xids.items() if xid in xids), None)
