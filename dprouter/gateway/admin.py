"""The routes for probes, scrapers and operators."""

from __future__ import annotations

import msgspec
from aiohttp import web

from dprouter.fleet.fleet import Fleet
from dprouter.gateway.relay import Relay
from dprouter.telemetry.metrics import CONTENT_TYPE, Metrics
from dprouter.telemetry.status import fleet_status


class AdminApi:
    def __init__(self, fleet: Fleet, relay: Relay, metrics: Metrics) -> None:
        self._fleet = fleet
        self._relay = relay
        self._metrics = metrics

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/livez", self._livez),
            web.get("/metrics", self._scrape),
            web.get("/admin/status", self._status),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        if self._relay.admitting and self._fleet.can_serve:
            return web.json_response({"status": "ok"})
        status = "no replica is ready" if self._relay.admitting else "shutting down"
        return web.json_response({"status": status}, status=503, headers={"Retry-After": "5"})

    async def _livez(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(body=msgspec.json.encode(fleet_status(self._fleet)))
