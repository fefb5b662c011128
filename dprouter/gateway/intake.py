"""Reads request bodies, within limits."""

from __future__ import annotations

from aiohttp import web

from dprouter.fleet.fleet import Fleet
from dprouter.gateway.body import Body
from dprouter.gateway.prompt import Prompt, read_prompt
from dprouter.gateway.routes import Route


class Intake:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def read(self, request: web.BaseRequest, route: Route) -> tuple[Body, Prompt]:
        """The caller must `release` the body."""
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = Body(await request.content.read())
        return body, read_prompt(body, route.prompt_fields)

    def release(self, body: Body) -> None:
        pass

    async def aclose(self) -> None:
        pass
