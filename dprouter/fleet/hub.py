"""Fetch a model from its hub once, before any replica starts.

The work is done by a child process, `dprouter.fleet.download`: the hubs' libraries stay out of the
gateway's memory, and a transfer that hangs can be killed.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import sys
from collections.abc import Mapping
from typing import Literal

import msgspec

from dprouter.diagnosis.checks.facts import ModelFacts

log = logging.getLogger("dprouter")

Weights = Literal["safetensors", "gguf"]
Cause = Literal["model-access", "model-not-found"]


class ModelUnavailable(Exception):
    """The hub gave a definite no, and the cache holds no whole copy."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
        self.message = message


class Order(msgspec.Struct, frozen=True):
    """What the child is asked for."""

    model: str
    hub: str
    weights: Weights
    revision: str | None

    @property
    def repo(self) -> str:
        return self.model.removesuffix(self.variant).rstrip(":/") if self.variant else self.model

    @property
    def variant(self) -> str | None:
        """The quantisation in `org/repo:Q4_K_M`, or the file in `org/repo/file.gguf`."""
        found = re.fullmatch(r"[^:]+:(.+)|[^/]+/[^/]+/(.+\.gguf)", self.model, re.IGNORECASE)
        return found[1] or found[2] if found else None


class Note(msgspec.Struct, tag=True):
    level: int
    message: str


class Fetched(msgspec.Struct, tag=True):
    path: str


class Refused(msgspec.Struct, tag=True):
    cause: Cause
    message: str


class Previewed(msgspec.Struct, tag=True):
    facts: ModelFacts | None


Report = Note | Fetched | Previewed | Refused


async def fetch_model(
    model: str, hub: str, weights: Weights, *, revision: str | None, env: Mapping[str, str]
) -> str:
    """Return what to hand the engine: a local folder, or a GGUF file (the first, if sharded).

    When the hub can't be reached and nothing is cached, warn and return `model` unchanged: the
    engine may still have a way to it.
    """
    answer = await _ask("dprouter.fleet.download", Order(model, hub, weights, revision), env)
    return answer.path if isinstance(answer, Fetched) else model


async def preview_model(
    model: str, hub: str, weights: Weights, *, revision: str | None, env: Mapping[str, str]
) -> ModelFacts | None:
    """Learn a model's size and config at the cost of downloading its config.json.

    Refuses what `fetch_model` would. None when the hub can't be reached and nothing is cached.
    """
    answer = await _ask("dprouter.fleet.preview", Order(model, hub, weights, revision), env)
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
