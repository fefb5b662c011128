"""The routes for probes, scrapers and operators."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec
from aiohttp import web

from dprouter.config import ConfigError
from dprouter.fleet.fleet import Fleet
from dprouter.fleet.reconciler import Progress
from dprouter.fleet.replica import Replica
from dprouter.gateway.access import Access
from dprouter.gateway.errors import ApiError
from dprouter.gateway.relay import Relay
from dprouter.telemetry.metrics import CONTENT_TYPE, Metrics
from dprouter.telemetry.status import fleet_status


@dataclass
class AdminApi:
    fleet: Fleet
    relay: Relay
    metrics: Metrics
    access: Access
    rollout: Progress
    reload_config: Callable[[], Awaitable[int]]

    async def health(self, request: web.BaseRequest, id: str) -> web.Response:
        if self.relay.admitting and self.fleet.can_serve:
            return web.json_response({"status": "ok"})
        status = "no replica is ready" if self.relay.admitting else "shutting down"
        return web.json_response({"status": status}, status=503, headers={"Retry-After": "5"})

    async def livez(self, request: web.BaseRequest, id: str) -> web.Response:
        return web.json_response({"status": "ok"})

    async def scrape(self, request: web.BaseRequest, id: str) -> web.Response:
        return web.Response(body=self.metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    async def status(self, request: web.BaseRequest, id: str) -> web.Response:
        if not self.access.is_admin(request):
            self.access.caller(request)
        status = fleet_status(self.fleet) | {"rollout": self.rollout}
        return web.json_response(body=msgspec.json.encode(status))

    async def reload(self, request: web.BaseRequest, id: str) -> web.Response:
        self._require_admin(request)
        try:
            return web.json_response({"rollout": await asyncio.shield(self.reload_config())})
        except ConfigError as error:
            raise ApiError(400, str(error), "invalid_config") from None

    async def order(self, request: web.BaseRequest, id: str, name: str, order: str) -> web.Response:
        self._require_admin(request)
        replica = self._replica(name)
        self.fleet.order(replica, restart=order == "restart")
        return web.json_response({"id": replica.spec.id, "restarts": replica.restarts.total()})

    def _replica(self, id: str) -> Replica:
        if id not in self.fleet.replicas:
            known = ", ".join(self.fleet.replicas)
            raise ApiError(404, f"There is no such replica. The replicas are: {known}.")
        return self.fleet.replicas[id]

    def _require_admin(self, request: web.BaseRequest) -> None:
        if not self.access.is_admin(request):
            message = "This needs the admin token, which is in the gateway's state folder."
            raise ApiError(401, message, "admin_token_required")
        if not self.relay.admitting:
            raise ApiError(503, "The gateway is shutting down.", "shutting_down")
