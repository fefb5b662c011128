"""Reads request bodies, within limits."""

from __future__ import annotations

import asyncio
import codecs

from dprouter.fleet.controller import Fleet
from dprouter.gateway.bodies.body import Body, LargeBody
from dprouter.gateway.bodies.form import Form, boundary_of
from dprouter.gateway.bodies.inflate import Inflater
from dprouter.gateway.bodies.outline import LARGE, Outliner, outline
from dprouter.gateway.bodies.prompt import Prompt, read_prompt
from dprouter.gateway.errors import ApiError
from dprouter.gateway.http.request import Request
from dprouter.gateway.routes import Route


class Intake:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._outliner = Outliner()
        self._held = 0  # bytes, in bodies that are arriving or not yet released

    async def read(self, request: Request, route: Route) -> tuple[Body, Prompt]:
        """The caller must `release` the body."""
        is_plain = not route.is_form and b"content-encoding" not in request.headers
        if is_plain and request.is_whole and request.received <= LARGE:
            self._check_room(request.received, request.received)
            body = Body(request.take())
            prompt = read_prompt(body, route.prompt_fields)
        else:
            body, prompt = await self._read_gradually(request, route)
        self._held += body.size
        return body, prompt

    def release(self, body: Body) -> None:
        self._held -= body.size

    async def aclose(self) -> None:
        await self._outliner.aclose()

    async def _read_gradually(self, request: Request, route: Route) -> tuple[Body, Prompt]:
        buffer = bytearray()
        try:
            boundary = boundary_of(request.header(b"content-type")) if route.is_form else None
            await self._receive(request, buffer)
            return await self._parse(memoryview(buffer), route, boundary)
        finally:
            self._held -= len(buffer)

    async def _receive(self, request: Request, buffer: bytearray) -> None:
        encoding = request.header(b"content-encoding").lower()
        inflater = None if encoding in ("", "identity") else Inflater(encoding)
        declared = int(request.header(b"content-length").lstrip("0") or 0)
        self._check_room(declared, declared)
        if request.header(b"expect").lower() == "100-continue" and request.is_http_1_1:
            request.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        while data := await request.connection.read(request):
            if inflater is None:
                self._keep(data, buffer)
                continue
            self._check_room(request.received, 0)  # it might inflate to nothing
            for piece in inflater.feed(data):
                self._keep(piece, buffer)
                await asyncio.sleep(0)
        if inflater:
            inflater.finish()

    def _keep(self, data: bytes, buffer: bytearray) -> None:
        self._check_room(len(buffer) + len(data), len(data))
        buffer += data
        self._held += len(data)

    def _check_room(self, size: int, more: int) -> None:
        """Refuse a body of `size` bytes, of which `more` are not held yet."""
        limits = self._fleet.config.limits
        if size > limits.max_body_bytes or size > limits.max_buffered_bytes:
            most = min(limits.max_body_bytes, limits.max_buffered_bytes)
            key = "max_body_bytes" if most == limits.max_body_bytes else "max_buffered_bytes"
            message = f"The body is larger than {most} bytes (`limits.{key}`)."
            raise ApiError(413, message, "request_too_large")
        if more and self._held + more > limits.max_buffered_bytes:
            message = "Open requests fill the gateway's buffers (`limits.max_buffered_bytes`)."
            raise ApiError(429, message, "buffers_full", retry_after=1)

    async def _parse(
        self, data: memoryview, route: Route, boundary: str | None
    ) -> tuple[Body, Prompt]:
        if bytes(data[:3]) == codecs.BOM_UTF8:
            data = data[3:]
        if len(data) > LARGE:
            found = await self._outliner.outline(data, route.prompt_fields, boundary)
        elif boundary:
            found = outline(bytes(data), route.prompt_fields, boundary)
        else:
            body = Body(bytes(data))
            return body, read_prompt(body, route.prompt_fields)
        if boundary:
            return Form(data, found.spans, found.digest, boundary), found.prompt
        return LargeBody(data, found.spans, found.digest), found.prompt
