"""Reads the config again, and hands it to the parts that follow it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable

from dprouter.config import Config, ConfigError, is_loopback
from dprouter.diagnosis.finding import Problem
from dprouter.fleet.fleet import Fleet
from dprouter.fleet.plan import make_plan
from dprouter.fleet.reconciler import Reconciler
from dprouter.gateway.access import Access
from dprouter.gateway.http.listener import load_certificate
from dprouter.telemetry.access_log import AccessLog

log = logging.getLogger("dprouter")

_FIXED_AT_START = ("host", "port", "state_dir")


class Reloader:
    def __init__(
        self,
        load: Callable[[], Config],
        fleet: Fleet,
        reconciler: Reconciler,
        access: Access,
        tls: ssl.SSLContext | None,
        access_log: AccessLog,
    ) -> None:
        self._tls = tls
        self._access_log = access_log
        self._load = load
        self._fleet = fleet
        self._reconciler = reconciler
        self._access = access
        self._at_start = fleet.config
        self._one_at_a_time = asyncio.Lock()

    async def reload(self) -> int:
        """Return the new plan's number. Raise `ConfigError`, and change nothing, if need be."""
        async with self._one_at_a_time:
            try:
                return await self._apply(await asyncio.to_thread(self._load))
            except (ConfigError, Problem, OSError) as error:
                log.error("Not reloaded: %s", error)
                raise ConfigError(str(error)) from None

    async def on_every(self, signalled: asyncio.Event) -> None:
        while await signalled.wait():
            signalled.clear()
            with contextlib.suppress(ConfigError):
                await self.reload()

    async def _apply(self, config: Config) -> int:
        is_open = not config.api_keys and not config.allow_anonymous
        if is_open and not is_loopback(self._at_start.host):
            message = (
                f"is empty, but the gateway listens on {self._at_start.host} until it restarts"
            )
            raise config.mistake(("api_keys",), message)
        plan, remarks = make_plan(config, *await self._fleet.site.cards.as_if_idle())
        load_certificate(config, self._tls)
        if bool(config.tls) != bool(self._tls):
            log.warning("Turning `tls` on or off takes effect only when dprouter is restarted.")
        for remark in remarks:
            log.warning("%s", remark)
        for key in _FIXED_AT_START:
            if getattr(config, key) != getattr(self._at_start, key):
                log.warning("A new `%s` takes effect only when dprouter is restarted.", key)
        log.info("Reloaded the config")
        self._access.apply(config)
        self._access_log.close(patience=0)
        return self._reconciler.want(config, plan)
