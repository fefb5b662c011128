"""Follows the lists of URLs that `discover` points to. A source that fails keeps its last list."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence

from dprouter.config import Config
from dprouter.config.discover import Discover
from dprouter.fleet.discovery.file import watch_file
from dprouter.fleet.discovery.kubernetes import watch_pods
from dprouter.fleet.plan import ReplicaSpec, remote_specs


class Discovery:
    def __init__(self, on_change: Callable[[Sequence[ReplicaSpec]], None]) -> None:
        self._on_change = on_change
        self._config: Config | None = None
        self._watches: dict[Discover, asyncio.Task[None]] = {}
        self._urls: dict[Discover, Sequence[str]] = {}

    def follow(self, config: Config) -> None:
        self._config = config
        sources = {entry.discover for entry in config.models if entry.discover}
        for source in self._watches.keys() - sources:
            self._watches.pop(source).cancel()
            self._urls.pop(source, None)
        for source in sources - self._watches.keys():
            found = functools.partial(self._found, source)
            if source.kubernetes:
                self._watches[source] = asyncio.create_task(watch_pods(source.kubernetes, found))
            elif source.file:
                self._watches[source] = asyncio.create_task(watch_file(source.file, found))
        self._publish()

    async def aclose(self) -> None:
        for watch in self._watches.values():
            watch.cancel()
        await asyncio.gather(*self._watches.values(), return_exceptions=True)

    def _found(self, source: Discover, urls: Sequence[str]) -> None:
        if self._urls.get(source) != urls:
            self._urls[source] = urls
            self._publish()

    def _publish(self) -> None:
        assert self._config is not None
        entries = [(e, self._urls.get(e.discover, ())) for e in self._config.models if e.discover]
        self._on_change([spec for entry, urls in entries for spec in remote_specs(entry, urls)])
