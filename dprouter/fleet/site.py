"""What all the replicas of one gateway share."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from dprouter.config import Timeouts
from dprouter.fleet.cards import Cards
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.preflight import Preflight
from dprouter.fleet.probes import Probes, make_client
from dprouter.fleet.weights import Weights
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
    # They keep no connection open, so there is nothing to close.
    _clients: dict[ssl.SSLContext | None, httpx.AsyncClient] = field(default_factory=dict)

    def probes(self, endpoint: Endpoint) -> Probes:
        tls = endpoint.address.tls
        if tls not in self._clients:
            self._clients[tls] = make_client(tls)
        return Probes(self._clients[tls], endpoint)

    @property
    def polling_stretch(self) -> float:
        """A large fleet is polled less often, so that polling costs the same at any size."""
        return max(self.replica_count / _POLLED_IN_FULL, 1)

    def log_of(self, replica: str) -> Path:
        return self.state_dir / "logs" / f"{replica}.log"
