"""The HTTP server."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from dprouter.gateway.admin import AdminApi
from dprouter.gateway.api import MAX_BODY, ModelApi, in_openai_shape

_BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn


def listen(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
    return socket.create_server(
        address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
    )


@contextlib.asynccontextmanager
async def serving(listener: socket.socket, api: ModelApi, admin: AdminApi) -> AsyncIterator[None]:
    app = web.Application(middlewares=[in_openai_shape], client_max_size=MAX_BODY)
    app.add_routes([*api.routes(), *admin.routes()])
    # A handler that is cancelled when its client leaves is what stops the engine's work.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
