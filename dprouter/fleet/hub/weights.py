"""One download for each model, however many replicas wait for it."""

from __future__ import annotations

import asyncio
import os

from dprouter.config import ModelEntry
from dprouter.diagnosis.catalog import finding_for
from dprouter.diagnosis.finding import Problem
from dprouter.fleet.hub.fetching import fetch_model
from dprouter.fleet.hub.messages import ModelUnavailable
from dprouter.fleet.plan import ReplicaSpec


class Weights:
    def __init__(self) -> None:
        self._fetches: dict[tuple[object, ...], asyncio.Task[str]] = {}

    async def locate(self, spec: ReplicaSpec) -> str:
        """Return what to hand the engine as its model."""
        entry = spec.entry
        if not entry.model or not is_on_a_hub(entry):
            return entry.model or entry.name
        order = (entry.model, entry.hub, spec.profile.weights)
        key = (*order, spec.revision)
        if key not in self._fetches:
            fetch = fetch_model(*order, revision=spec.revision, env={**os.environ, **entry.env})
            self._fetches[key] = asyncio.create_task(fetch)
        try:
            return await asyncio.shield(self._fetches[key])
        except ModelUnavailable as error:
            self._fetches.pop(key, None)
            raise Problem(finding_for(error.cause, error.message)) from None
        except OSError as error:
            self._fetches.pop(key, None)
            failure = finding_for("unknown", "The download could not be started.", repr(error))
            raise Problem(failure) from None

    async def aclose(self) -> None:
        for fetch in self._fetches.values():
            fetch.cancel()
        await asyncio.gather(*self._fetches.values(), return_exceptions=True)


def is_on_a_hub(entry: ModelEntry) -> bool:
    """Whether we fetch the model. A `command` may run where our files can't be seen."""
    return bool(entry.model) and not (entry.command or entry.is_local or entry.hub == "none")
