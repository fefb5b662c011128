"""The console log. A thread does the writing, so a pipe that nobody reads can't stall a token."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import re
import threading
from collections.abc import Iterator

_BACKLOG = 10_000
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove what a terminal would act on. Engines' output is quoted in our messages."""
    return _ESCAPES.sub("", text)


class LineWriter:
    """Writes lines to a descriptor in the background, and drops them rather than wait."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def close(self) -> None:
        self.write(b"")
        self._thread.join(timeout=1)

    def _write_all(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                while line:
                    line = line[os.write(self._descriptor, line) :]


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        self.writer = LineWriter(2)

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
