"""Accepts connections, and keeps the time for all of them."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from email.utils import formatdate

from dprouter.gateway.http.connection import LONGEST_IDLE, Connection
from dprouter.gateway.http.listener import BACKLOG
from dprouter.gateway.http.request import Request
from dprouter.gateway.http.response import Response

_LAST_WRITES = 1.0  # seconds that they get at shutdown


class Server:
    def __init__(
        self,
        handle: Callable[[Request], Awaitable[Response | None]],
        read_timeout: Callable[[], float],
    ) -> None:
        """`handle` returns None if it has streamed its reply."""
        self.handle = handle
        self._read_timeout = read_timeout
        self._loop = asyncio.get_running_loop()
        self.clock, self.create_task = self._loop.time, self._loop.create_task
        self.connections: set[Connection] = set()
        self.date = formatdate(usegmt=True)

    @contextlib.asynccontextmanager
    async def serving(
        self, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> AsyncIterator[None]:
        acceptor = await self._loop.create_server(
            lambda: Connection(self),
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            # After 30 s by default, what a slow reader has yet to get would be thrown away.
            ssl_shutdown_timeout=LONGEST_IDLE if tls else None,
        )
        timekeeper = asyncio.create_task(self._keep_time())
        try:
            yield
        finally:
            timekeeper.cancel()
            acceptor.close()
            await self._close_connections()

    async def until_sent(self) -> None:
        """Wait for slow readers to get the replies that have been written."""
        behind = list(self.connections)  # it only shrinks, so new requests can't hold us up
        while behind := [each for each in behind if each in self.connections and each.is_sending]:
            await asyncio.sleep(0.1)

    async def _keep_time(self) -> None:
        """One sweep a second costs less than a timer for each request."""
        while True:
            await asyncio.sleep(1)
            self.date = formatdate(usegmt=True)
            now, read_timeout = self.clock(), self._read_timeout()
            for connection in list(self.connections):
                connection.check_time(now, read_timeout)

    async def _close_connections(self) -> None:
        for connection in list(self.connections):
            connection.close_when_answered()
        deadline = self.clock() + _LAST_WRITES
        while self.connections and self.clock() < deadline:
            await asyncio.sleep(0.02)
        for connection in list(self.connections):
            connection.transport.abort()
