"""The kernel's count of the processes that it has killed for lack of memory."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path


def oom_kills() -> int:
    """Count them in our cgroup or, where that can't be read, on the whole host."""
    counters = [Path("/proc/vmstat")]
    with contextlib.suppress(OSError):
        if group := re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            counters.insert(0, Path("/sys/fs/cgroup", group[1], "memory.events"))
    for counter in counters:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE):
                return int(found[1])
    return 0
