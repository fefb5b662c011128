"""What all the replicas of one gateway share."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from dprouter.config import Timeouts
from dprouter.fleet.cards import Cards
from dprouter.fleet.hub.weights import Weights
from dprouter.fleet.preflight import Preflight
from dprouter.gpus.events import GpuMonitor

_POLLED_IN_FULL = 32


@dataclass
class Site:
    state_dir: Path
    weights: Weights
    cards: Cards
    preflight: Preflight = field(default_factory=Preflight)
    monitor: GpuMonitor = field(default_factory=GpuMonitor)
    timeouts: Timeouts = field(default_factory=Timeouts)
    explained: dict[tuple[str, str], float] = field(default_factory=dict)  # failures, and when

    replica_count: int = 0

    @property
    def polling_stretch(self) -> float:
        """A large fleet is polled less often, so that polling costs the same at any size."""
        return max(self.replica_count / _POLLED_IN_FULL, 1)

    def log_of(self, replica: str) -> Path:
        return self.state_dir / "logs" / f"{replica}.log"
