"""The gateway's side: asks a child process for a model, or for the facts about one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
from collections.abc import Mapping

import msgspec

from dprouter.diagnosis.checks.facts import ModelFacts
from dprouter.engine.hub.messages import (
    Fetched,
    ModelUnavailable,
    Note,
    Order,
    Previewed,
    Refused,
    Report,
    Weights,
)

log = logging.getLogger("dprouter")


async def fetch_model(
    model: str, hub: str, weights: Weights, *, revision: str | None, env: Mapping[str, str]
) -> str:
    """Return what to hand the engine: a local folder, or a GGUF file (the first, if sharded).

    When the hub can't be reached and nothing is cached, warn and return `model` unchanged: the
    engine may still have a way to it.
    """
    answer = await _ask("dprouter.engine.hub.download", Order(model, hub, weights, revision), env)
    return answer.path if isinstance(answer, Fetched) else model


async def preview_model(
    model: str, hub: str, weights: Weights, *, revision: str | None, env: Mapping[str, str]
) -> ModelFacts | None:
    """Learn a model's size and config at the cost of downloading its config.json.

    Refuses what `fetch_model` would. None when the hub can't be reached and nothing is cached.
    """
    answer = await _ask("dprouter.engine.hub.preview", Order(model, hub, weights, revision), env)
    return answer.facts if isinstance(answer, Previewed) else None


async def _ask(module: str, order: Order, env: Mapping[str, str]) -> Report | None:
    if order.variant and order.weights != "gguf":
        return None  # an engine that reads GGUF on the side has its own way to fetch it
    pipe = asyncio.subprocess.PIPE
    # Nothing is written to the child's stdin. It ends when that closes, as it does if we die.
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", module, msgspec.json.encode(order).decode()),
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
        env=dict(env),  # uvloop takes no other mapping
    )
    assert child.stdin
    assert child.stdout
    try:
        async for line in child.stdout:
            match msgspec.json.decode(line, type=Report):
                case Note(level, message):
                    log.log(level, "%s: %s", order.model, message)
                case Refused(cause, message):
                    raise ModelUnavailable(cause, message)
                case answer:
                    return answer
        status = await child.wait()
        log.warning(
            "%s: the download ended with status %d; the engine may try", order.model, status
        )
        return None
    finally:
        child.stdin.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(child.wait(), 2)  # time to remove its partial files
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()
