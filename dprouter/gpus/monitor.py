"""Print a line of JSON for each Xid event, the driver's report of a fault, until stdin closes.

A script that `watch_gpus` runs: the wait blocks, and NVML may hang.
"""

import contextlib
import json
import os
import signal
import threading
import time
from typing import Any

import pynvml as nvml

_WAIT_MS = 1000


def _handles() -> dict[str, Any]:
    handles = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            handles[nvml.nvmlDeviceGetUUID(handle)] = handle
    return handles


def _address(handle: Any) -> bytes:
    return bytes(handle)


def watch() -> None:
    nvml.nvmlInit()
    handles = _handles()
    # A card that has fallen off the bus can no longer be asked who it is.
    uuids = {_address(handle): uuid for uuid, handle in handles.items()}
    events = nvml.nvmlEventSetCreate()
    for handle in handles.values():
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
    while True:
        try:
            event = nvml.nvmlEventSetWait_v2(events, _WAIT_MS)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_TIMEOUT:
                time.sleep(_WAIT_MS / 1000)
        else:
            if uuid := uuids.get(_address(event.device)):
                print(json.dumps({"uuid": uuid, "xid": event.eventData}), flush=True)


def _watch_while_supported() -> None:
    with contextlib.suppress(nvml.NVMLError):
        watch()
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the gateway
    threading.Thread(target=_watch_while_supported, daemon=True).start()
    os.read(0, 1)
    os._exit(0)
