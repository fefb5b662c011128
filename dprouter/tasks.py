"""Ways to run tasks that let no exception go unseen."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

log = logging.getLogger("dprouter")

_LONGEST_PAUSE = 60.0


async def wait_first(*runners: Coroutine[Any, Any, object]) -> None:
    """End as the first to finish does, by returning or raising. The others are cancelled."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


async def keep_running(work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
    """Run background work to its end. If it raises, say so and start it again."""
    pause = 1.0
    while True:
        try:
            return await work(*arguments)
        except Exception:
            log.exception("A bug in dprouter ended %s. It restarts in %g s.", work.__name__, pause)
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
