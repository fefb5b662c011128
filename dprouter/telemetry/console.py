"""The console log. A thread does the writing, so a pipe that nobody reads can't stall a token."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator

from dprouter.text import printable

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


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        self.writer = LineWriter(lambda: os.dup(2))

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(self.format(record))
        if record.levelno == logging.WARNING:
            line = line.replace(" ", " warning: ", 1)
        self.writer.write(line.encode(errors="replace") + b"\n")


@contextlib.contextmanager
def console_log() -> Iterator[None]:
    handler = _ConsoleHandler()
    logging.getLogger().addHandler(handler)
    logging.getLogger("dprouter").setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        handler.writer.close()
