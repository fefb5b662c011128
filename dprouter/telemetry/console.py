"""The console log."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

from dprouter.telemetry.line_writer import LineWriter
from dprouter.text import printable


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
