"""Prometheus metrics. Every label's values come from the config, never from a client."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from dprouter.fleet.fleet import Fleet
from dprouter.fleet.states import State

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_REPLICA = ["model", "replica"]
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(_FleetCollector(fleet))
        self._requests = Counter(
            "dprouter_requests_total",
            "Requests that a replica was given, by the status they ended with (499: client left).",
            [*_REPLICA, "code"],
            registry=self._registry,
        )
        self._duration = Histogram(
            "dprouter_request_duration_seconds",
            "Time from dispatch to the end of a whole answer.",
            _REPLICA,
            buckets=_SECONDS,
            registry=self._registry,
        )

    def count(self, model: str, replica: str, status: int, seconds: float) -> None:
        self._requests.labels(model, replica, status).inc()
        if status == 200:
            self._duration.labels(model, replica).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _FleetCollector(Collector):
    """Reads the fleet at each scrape, so that no gauge can drift from the truth."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        state = GaugeMetricFamily(
            "dprouter_replica_state", "1 for the replica's state.", labels=[*_REPLICA, "state"]
        )
        tokens = GaugeMetricFamily(
            "dprouter_outstanding_tokens", "Tokens booked on the replica.", labels=_REPLICA
        )
        requests = GaugeMetricFamily(
            "dprouter_requests_in_flight", "Requests open on the replica.", labels=_REPLICA
        )
        restarts = CounterMetricFamily(
            "dprouter_replica_restarts_total", "Restarts, by cause.", labels=[*_REPLICA, "cause"]
        )
        for id, replica in self._fleet.replicas.items():
            labels, backend = [replica.spec.entry.name, id], replica.backend
            for possible in State:
                state.add_metric([*labels, possible], replica.state is possible)
            tokens.add_metric(labels, replica.outstanding_tokens)
            requests.add_metric(labels, len(backend.leases) if backend else 0)
            # The usual cause starts at zero, so that its first increase can be seen.
            for cause, count in {"engine-crash": 0, **replica.restarts}.items():
                restarts.add_metric([*labels, cause], count)
        yield from (state, tokens, requests, restarts)
