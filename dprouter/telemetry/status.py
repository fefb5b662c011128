"""The fleet as `/admin/status` shows it."""

from __future__ import annotations

from typing import Any

from dprouter.fleet.fleet import Fleet
from dprouter.fleet.replica import Replica


def fleet_status(fleet: Fleet) -> dict[str, Any]:
    return {
        "models": [
            {
                "name": name,
                "queued": pool.queue.count,
                "replicas": list(map(_describe, fleet.replicas_of(name))),
            }
            for name, pool in fleet.pools.items()
        ]
    }


def _describe(replica: Replica) -> dict[str, Any]:
    backend = replica.backend
    return {
        "id": replica.spec.id,
        "state": replica.state,
        "pid": replica.engine and replica.engine.pid,
        "gpus": [gpu.index for gpu in replica.gpus],
        "outstanding_tokens": replica.outstanding_tokens,
        "requests": len(backend.leases) if backend else 0,
        "restarts": replica.restarts.total(),
        "last_failure": replica.last_failure,
    }
