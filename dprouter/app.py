"""Wires the parts together, and runs them from the plan to the last engine's exit."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import resource
import secrets
import shlex
import signal
import socket
from pathlib import Path

import uvloop

from dprouter.config import Config, is_loopback
from dprouter.fleet import strays
from dprouter.fleet.cards import Cards, claimed_elsewhere, lost_cards
from dprouter.fleet.fleet import Fleet
from dprouter.fleet.plan import ReplicaSpec, make_plan
from dprouter.fleet.probes import make_client
from dprouter.fleet.racing import race
from dprouter.fleet.site import Site
from dprouter.fleet.weights import Weights
from dprouter.gateway.access import Access
from dprouter.gateway.admin import AdminApi
from dprouter.gateway.api import ModelApi
from dprouter.gateway.relay import Relay
from dprouter.gateway.server import listen, serving
from dprouter.gpus.events import watch_gpus
from dprouter.gpus.inventory import read_inventory
from dprouter.instance import Instance, claim_state_dir, published
from dprouter.telemetry.console import console_log
from dprouter.telemetry.metrics import Metrics

log = logging.getLogger("dprouter")


def serve(config: Config, path: Path | None) -> int:
    """Serve until told to stop, and return the exit code."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    strays.adopt_orphans()
    with console_log(), claim_state_dir(config.state_dir, path) as state_dir:
        return uvloop.run(_serve(config, path, state_dir))


class _StopSignals:
    def __init__(self) -> None:
        self.first, self.second = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._receive)

    def _receive(self) -> None:
        (self.second if self.first.is_set() else self.first).set()


async def _serve(config: Config, path: Path | None, state_dir: Path) -> int:
    signals = _StopSignals()
    inventory = await read_inventory()
    plan, remarks = make_plan(config, inventory, claimed_elsewhere(inventory.gpus))
    _print_plan(plan, state_dir)
    for remark in remarks + lost_cards(inventory, plan):
        log.warning("%s", remark)
    if is_loopback(config.host) and _in_container():
        log.warning(
            "%s is loopback inside a container, where a published port can't reach it. "
            "To use the gateway from outside, set `host: 0.0.0.0`.",
            config.host,
        )

    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listen(config))
        client = await stack.enter_async_context(make_client())
        weights = await stack.enter_async_context(contextlib.aclosing(Weights()))
        fleet = Fleet(config, Site(state_dir, client, weights, Cards(inventory)))
        metrics = Metrics(fleet)
        relay = Relay(fleet, metrics)
        fleet.reconcile(config, plan)
        if inventory.gpus:
            stack.callback(asyncio.create_task(watch_gpus(fleet.on_xid)).cancel)

        url, token = _url_of(listener), secrets.token_urlsafe()
        access = Access(config, token)
        api, admin = ModelApi(fleet, relay, access), AdminApi(fleet, relay, metrics, access)
        await stack.enter_async_context(serving(listener, api, admin))
        instance = Instance(url, os.getpid(), str(path or ""), str(state_dir), token)
        stack.enter_context(published(instance))
        log.info("Listening on %s", url)

        await race(
            signals.first.wait(), _announce(fleet, url), fleet.until(lambda: fleet.is_hopeless)
        )
        hopeless = fleet.is_hopeless
        if hopeless:
            log.error("No replica can start, so there is nothing to serve.")
        else:
            log.info("Stopping when the open requests have ended. Signal again to stop now.")
        for replica in fleet.replicas.values():
            replica.stop_admitting()
        await race(relay.drain(), signals.second.wait(), asyncio.sleep(config.timeouts.drain))
        await relay.close()
        await race(fleet.stop(), signals.second.wait())
        return int(hopeless)


def _print_plan(plan: list[ReplicaSpec], state_dir: Path) -> None:
    rows = [(s.id, s.where, s.profile.name, s.entry.model or s.entry.name) for s in plan]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    log.info("Plan:\n  %s\n  Logs are in %s", "\n  ".join(lines), state_dir / "logs")


def _in_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv")
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, marks))


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _announce(fleet: Fleet, url: str) -> None:
    """Once the replicas have settled, print a request that works."""
    await fleet.until(lambda: fleet.can_serve and fleet.is_settled)
    probes = next(r.engine.probes for r in fleet.replicas.values() if r.backend and r.engine)
    if path := probes.working_path:
        body = json.dumps(probes.example())
        curl = f"curl {url}{path} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
        if fleet.config.api_keys:
            curl += ' -H "Authorization: Bearer $API_KEY"'
        log.info("Ready. Try it:\n\n  %s\n", curl)
    await asyncio.Future()
