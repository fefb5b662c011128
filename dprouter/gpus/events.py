"""What the driver reports while the GPUs work."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

_MONITOR = Path(__file__).with_name("monitor.py")


class Xid(msgspec.Struct, frozen=True):
    uuid: str
    xid: int


async def watch_gpus(on_xid: Callable[[Xid], None]) -> None:
    """Pass on Xid events until cancelled. Return if this driver offers none."""
    monitor = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", str(_MONITOR)),
        stdin=asyncio.subprocess.PIPE,  # the monitor exits when this closes
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    assert monitor.stdout is not None
    try:
        async for line in monitor.stdout:
            with contextlib.suppress(msgspec.DecodeError):
                on_xid(msgspec.json.decode(line, type=Xid))
    finally:
        with contextlib.suppress(ProcessLookupError):
            monitor.kill()
