"""Print a line of JSON for each Xid event, and the cards' readings now and then.

A script that `GpuMonitor` runs, since NVML's wait blocks and may hang. It ends with its stdin.
"""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

_INTERVAL = 2.0


def watch() -> None:
    nvml.nvmlInit()
    events = _optional(nvml.nvmlEventSetCreate)
    cards = {}  # by handle, as a card that has fallen off the bus can't be asked who it is
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            name = _optional(nvml.nvmlDeviceGetName, handle)
            identity = {"index": index, "uuid": nvml.nvmlDeviceGetUUID(handle), "name": name}
            cards[bytes(handle)] = handle, identity
            nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
    while True:
        due = time.monotonic() + _INTERVAL
        _print([identity | _reading(handle) for handle, identity in cards.values()])
        while (left := due - time.monotonic()) > 0:
            event = _optional(nvml.nvmlEventSetWait_v2, events, int(left * 1000) + 1)
            if event is None:  # a timeout, or a driver with no events
                time.sleep(max(due - time.monotonic(), 0))
            elif card := cards.get(bytes(event.device)):
                _print({"uuid": card[1]["uuid"], "xid": event.eventData})


def _reading(handle: Any) -> dict[str, Any]:
    memory = _optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    busy = _optional(nvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(nvml.nvmlDeviceGetPowerUsage, handle)
    return {
        "memory_used": memory and memory.used,
        "memory_total": memory and memory.total,
        "utilization": busy and busy.gpu / 100,
        "temperature": _optional(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
        "power": milliwatts and milliwatts / 1000,
    }


def _optional(call: Callable[..., Any], *args: Any) -> Any:
    with contextlib.suppress(nvml.NVMLError):
        return call(*args)


def _print(report: object) -> None:
    print(json.dumps(report), flush=True)


def _watch_then_exit() -> None:
    try:
        watch()
    finally:
        os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway
    threading.Thread(target=_watch_then_exit, daemon=True).start()
    os.read(0, 1)
    os._exit(0)
