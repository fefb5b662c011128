"""The ready pods that match a label selector."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dprouter.config.discover import Pods


async def watch_pods(pods: Pods, found: Callable[[Sequence[str]], None]) -> None:
    raise NotImplementedError
