"""Merges a stream's writes while the gateway is busy.

Relaying a token costs mostly system calls. A stream whose reads pause for a moment delivers
several tokens for the price of one. An idle gateway never pauses, so token gaps stay true.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

_PAUSE = 0.025
_WRITES_PER_SAMPLE = 1000
# Shares of one core. Merging lowers the load, so it must stop well below where it starts.
_START_MERGING = 0.5
_STOP_MERGING = 0.15


class Pacer:
    def __init__(self) -> None:
        self._merging = False
        self._writes_left = _WRITES_PER_SAMPLE
        self._sampled = (time.monotonic(), time.thread_time())
        self._paused: list[Callable[[], None]] = []

    def should_pause(self) -> bool:
        """Count a write, and say whether its stream should now rest."""
        self._writes_left -= 1
        if self._writes_left <= 0:
            self._sample_load()
        return self._merging

    def resume_soon(self, resume: Callable[[], None]) -> None:
        if not self._paused:
            asyncio.get_running_loop().call_later(_PAUSE, self._resume_all)
        self._paused.append(resume)

    def _resume_all(self) -> None:
        paused, self._paused = self._paused, []
        for resume in paused:
            resume()
        if time.monotonic() - self._sampled[0] > 1:
            self._sample_load()

    def _sample_load(self) -> None:
        wall, cpu = time.monotonic(), time.thread_time()
        load = (cpu - self._sampled[1]) / (wall - self._sampled[0])
        self._merging = load > (_STOP_MERGING if self._merging else _START_MERGING)
        self._sampled = (wall, cpu)
        self._writes_left = _WRITES_PER_SAMPLE
