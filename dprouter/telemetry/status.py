"""The fleet as `/admin/status` shows it."""

from __future__ import annotations

from typing import Any

from dprouter.fleet.replica import Replica
from dprouter.telemetry.meters import Meters, ReplicaMeters


def fleet_status(meters: Meters) -> dict[str, Any]:
    fleet = meters.fleet
    models = [
        {
            "name": name,
            "queued": pool.queue.count,
            "replicas": [_describe(r, meters.replicas[r.spec.id]) for r in fleet.replicas_of(name)],
        }
        for name, pool in fleet.pools.items()
    ]
    # A replica's successor or predecessor, while the two run side by side.
    handovers = [
        _describe(replica, meters.replicas[replica.id])
        for replica in fleet.state.replicas
        if replica.slot and fleet.replicas[replica.id] is not replica
    ]
    return {"handovers": handovers, "models": models, "gpus": fleet.monitor.readings}


def _describe(replica: Replica, meters: ReplicaMeters) -> dict[str, Any]:
    backend = replica.backend
    return {
        "id": replica.spec.id,
        "state": replica.state,
        "engine": replica.as_last_seen.profile.name,
        "ready_replicas": backend.replicas if backend and backend.ready else 0,
        "url": replica.spec.url,
        "pid": replica.engine and replica.engine.pid,
        "gpus": [gpu.index for gpu in replica.gpus],
        "outstanding_tokens": replica.outstanding_tokens,
        "requests": len(backend.leases) if backend else 0,
        "context_tokens": backend.context - backend.shared_context if backend else 0,
        "kv_tokens": backend and backend.capacity.kv_tokens,
        "tokens_per_second": list(meters.throughput),
        "restarts": replica.restarts.total(),
        "warnings": replica.engine.warnings if replica.engine else (),
        "is_down": replica.is_down,
        "is_stuck": replica.is_stuck,
        "last_failure": replica.last_failure,
    }
