"""The routes for probes, scrapers and operators."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from dprouter.config import ConfigError
from dprouter.fleet.fleet import Fleet
from dprouter.fleet.reconciler import Progress
from dprouter.gateway.access import Access
from dprouter.gateway.errors import ApiError
from dprouter.gateway.relay import Relay
from dprouter.telemetry.metrics import CONTENT_TYPE, Metrics
from dprouter.telemetry.status import fleet_status


class AdminApi:
    def __init__(
        self,
        fleet: Fleet,
        relay: Relay,
        metrics: Metrics,
        access: Access,
        rollout: Progress,
        reload: Callable[[], Awaitable[int]],
    ) -> None:
        self._rollout = rollout
        self._reload_config = reload
        self._access = access
        self._fleet = fleet
        self._relay = relay
        self._metrics = metrics

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/livez", self._livez),
            web.get("/metrics", self._scrape),
            web.get("/admin/status", self._status),
            web.post("/admin/reload", self._reload),
            web.post("/admin/replicas/{id}/{order:drain|restart}", self._order),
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
        if not self._access.is_admin(request):
            self._access.caller(request)
        return web.json_response(
            body=msgspec.json.encode(fleet_status(self._fleet) | {"rollout": self._rollout})
        )

    async def _reload(self, request: web.Request) -> web.Response:
        self._require_admin(request)
        try:
            return web.json_response({"rollout": await asyncio.shield(self._reload_config())})
        except ConfigError as error:
            raise ApiError(400, str(error), "invalid_config") from None

    async def _order(self, request: web.Request) -> web.Response:
        self._require_admin(request)
        replica = self._fleet.replicas.get(request.match_info["id"])
        if replica is None:
            known = ", ".join(self._fleet.replicas)
            raise ApiError(404, f"There is no such replica. The replicas are: {known}.")
        self._fleet.order(replica, restart=request.match_info["order"] == "restart")
        return web.json_response({"id": replica.spec.id, "restarts": replica.restarts.total()})

    def _require_admin(self, request: web.Request) -> None:
        if not self._access.is_admin(request):
            message = "This needs the admin token, which is in the gateway's state folder."
            raise ApiError(401, message, "admin_token_required")
        if not self._relay.admitting:
            raise ApiError(503, "The gateway is shutting down.", "shutting_down")
