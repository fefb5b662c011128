"""The HTTP server."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import AsyncIterator

from aiohttp import web

from dprouter.config import Config
from dprouter.diagnosis.finding import Finding, Problem
from dprouter.gateway.admin import AdminApi
from dprouter.gateway.api import MAX_BODY, ModelApi, in_openai_shape

_BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn


def listen(config: Config) -> socket.socket:
    host, port = config.host, config.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        return socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            message = f"can't listen on {host}:{port}: {error.strerror}"
            raise config.mistake(("host",), message) from None
        fix = f"Pass another --port, or stop what `ss -ltnp 'sport = :{port}'` shows."
        raise Problem(Finding("port-in-use", f"Port {port} is taken.", fix, str(error))) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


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
