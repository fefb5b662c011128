"""Reads the end of a rotated log, and then what is added to it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_FIRST_READ = 256 * 1024
_MOST_AT_ONCE = 2**20


def read_log(path: Path, cursor: str, lines: int) -> tuple[str, str]:
    """Return the text after `cursor`, or the last `lines` without one, and the next cursor."""
    inode, _, offset = cursor.partition(":")
    is_following = inode.isdecimal() and offset.isdecimal() and len(offset) < 19
    if is_following:
        for candidate in (path, path.with_name(f"{path.name}.1")):
            with contextlib.suppress(OSError), candidate.open("rb") as log:
                if str(os.fstat(log.fileno()).st_ino) == inode:
                    log.seek(int(offset))
                    data = log.read(_MOST_AT_ONCE)
                    if data or candidate is path:
                        return data.decode(errors="replace"), f"{inode}:{log.tell()}"
    try:
        with path.open("rb") as log:
            status = os.fstat(log.fileno())
            log.seek(start := 0 if is_following else max(status.st_size - _FIRST_READ, 0))
            data = log.read(min(status.st_size - start, _MOST_AT_ONCE))
            cursor = f"{status.st_ino}:{log.tell()}"
    except OSError:
        return "", "0:0"
    if not is_following:
        data = b"".join(data.splitlines(keepends=True)[-lines:] if lines else [])
    return data.decode(errors="replace"), cursor
