"""What the checks before a launch are told about one replica."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from dprouter.config import ModelEntry
from dprouter.gpus.inventory import Gpu


class Traits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `checks` section of an engine's profile."""


@dataclass(frozen=True)
class Subject:
    id: str
    entry: ModelEntry
    traits: Traits
    gpus: tuple[Gpu, ...]  # freshly read; empty on the CPU, or while it waits for a card
    group_size: int  # 0 on the CPU
    program: str  # as written
    program_path: str | None  # None if it isn't installed
    install: str  # the command that installs it
    model: str  # a local folder or file once downloaded, else the hub id
    env: Mapping[str, str]  # the engine's whole environment
