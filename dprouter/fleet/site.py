"""What all the replicas of one gateway share."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import httpx

from dprouter.config import Timeouts
from dprouter.fleet.cards import Cards
from dprouter.fleet.preflight import Preflight
from dprouter.fleet.weights import Weights
from dprouter.gpus.events import GpuMonitor


@dataclass
class Site:
    state_dir: Path
    client: httpx.AsyncClient
    weights: Weights
    cards: Cards
    preflight: Preflight = field(default_factory=Preflight)
    monitor: GpuMonitor = field(default_factory=GpuMonitor)
    timeouts: Timeouts = field(default_factory=Timeouts)
    explained: dict[tuple[str, str], float] = field(default_factory=dict)  # failures, and when

    def log_of(self, replica: str) -> Path:
        return self.state_dir / "logs" / f"{replica}.log"
