"""A thread does a log's writing, so that a pipe that nobody reads can't stall a token."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable

_BACKLOG = 10_000


class LineWriter:
    """Writes lines in the background, and drops them rather than wait."""

    def __init__(self, open_descriptor: Callable[[], int]) -> None:
        self._open = open_descriptor  # even that can block, on a named pipe
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(line)

    def close(self, patience: float = 1) -> None:
        self._lines.put(b"")
        self._thread.join(patience)

    def _write_all(self) -> None:
        try:
            descriptor = self._open()
        except OSError as error:
            logging.getLogger("dprouter").warning("A log can't be opened: %s", error)
            return
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                while line:
                    line = line[os.write(descriptor, line) :]
        os.close(descriptor)
