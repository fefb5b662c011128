"""Watches an engine start. Real starts take half an hour, so only a lack of progress ends one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time

import psutil

from dprouter.diagnosis.finding import Finding, Problem
from dprouter.fleet.probes import Health, Probes
from dprouter.fleet.process import EngineProcess

log = logging.getLogger("dprouter")

_ANNOUNCE_EVERY = 10.0
_BYTES_OF_PROGRESS = 32 * 2**20
# Our own probes in its access log, and what a stuck engine prints while it waits.
_CHATTER = re.compile(r"HTTP/1\.|GET /|POST /|[Ww]aiting for|No available shared memory broadcast")


async def until_warm(probes: Probes) -> None:
    pause = 0.02
    while not (await probes.health() is Health.WELL and await probes.warm_up()):
        await asyncio.sleep(pause)
        pause = min(pause * 1.2, 1.0)


async def watch_progress(id: str, process: EngineProcess, probes: Probes, patience: float) -> None:
    """Tell how the start is going, and raise once it has stood still for `patience` seconds."""
    began = looked = announced = progressed = time.monotonic()
    last_line, loaded = "", 0
    while looked - progressed < patience:
        await asyncio.sleep(min(1.0, patience / 4))
        lines = process.transcript.since(looked).splitlines()
        looked = time.monotonic()
        if news := [line for line in lines if line.strip() and not _CHATTER.search(line)]:
            last_line, progressed = news[-1].strip(), looked
        if (now_loaded := _bytes_loaded(process.pid)) > loaded + _BYTES_OF_PROGRESS:
            loaded, progressed = now_loaded, looked
        if looked - announced >= _ANNOUNCE_EVERY:
            announced = looked
            log.info("%s: starting for %.0f s: %.120s", id, looked - began, last_line or "silent")
    raise Problem(
        Finding(
            "hang",
            f"The engine made no progress for {patience:g} s while starting; {probes.last_answer}.",
            "If this start is slow and silent by nature, raise `timeouts.start`.",
            evidence=last_line,
        )
    )


def _bytes_loaded(pid: int | None) -> int:
    """Weights being read show here. CPU time would mislead: a hung NCCL spins."""
    total = 0
    with contextlib.suppress(psutil.Error, OSError):
        if pid is not None:
            engine = psutil.Process(pid)
            for member in (engine, *engine.children(recursive=True)):
                total += member.memory_info().rss + member.io_counters().read_bytes
    return total
