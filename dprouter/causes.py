"""The names of what can go wrong, shared by the config, the checks, the status and the metrics."""

from typing import Literal

Cause = Literal[
    "shm-too-small",
    "gpu-out-of-memory",
    "gpu-memory-taken",
    "kv-cache-too-small",
    "host-out-of-memory",
    "killed",
    "nvml-failure",
    "driver-mismatch",
    "fabric-manager",
    "gpu-hardware",
    "bad-gpu-selection",
    "bad-parallel-size",
    "nccl-library",
    "nccl-peer-access",
    "port-in-use",
    "compile-cache-race",
    "cpu-fallback",
    "model-access",
    "model-not-found",
    "model-unsupported",
    "remote-code",
    "engine-missing",
    "bad-argument",
    "engine-crash",
    "hang",
    "unknown",
]
