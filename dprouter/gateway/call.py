"""One call to the model API: what the client asked for, and how to put it to an engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dprouter.fleet.endpoint import Endpoint
from dprouter.gateway.body import Body
from dprouter.routing.ledger import Demand

_BYTES_PER_TOKEN = 4
_ASSUMED_MAX_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    prompt_fields: tuple[str, ...]
    generates: bool = True


# Engines have routes that load weights and stop servers, so only these exact paths are forwarded.
ROUTES = (
    Route("/v1/chat/completions", ("tools", "messages")),
    Route("/v1/completions", ("prompt",)),
    Route("/v1/embeddings", ("input", "messages"), generates=False),
)


class Call:
    __slots__ = ("body", "choices", "id", "model", "route", "stream", "stream_options")

    def __init__(self, id: str, route: Route, body: Body, model: str) -> None:
        self.id = id
        self.route = route
        self.body = body
        self.model = model
        self.stream = route.generates and bool(body.get("stream", bool))
        self.stream_options: dict[str, Any] = body.get("stream_options", dict) or {}
        self.choices = max(body.get("n", int) or 1, 1)

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options.get("include_usage"))

    def demand(self) -> Demand:
        prompt_tokens = self.body.size_of(*self.route.prompt_fields) // _BYTES_PER_TOKEN + 1
        if not self.route.generates:
            return Demand(prompt_tokens, 0)
        limit = self.body.get("max_completion_tokens", int) or self.body.get("max_tokens", int)
        return Demand(prompt_tokens, self.choices * max(limit or _ASSUMED_MAX_TOKENS, 1))

    def encode_for(self, endpoint: Endpoint) -> tuple[bytes, bytes]:
        """Return the head and the body of the HTTP request that asks `endpoint` for this."""
        changes: dict[str, Any] = {}
        if self.body.get("model", str) != endpoint.model:
            changes["model"] = endpoint.model
        if self.stream and endpoint.wire.stream_usage and not self.wants_usage:
            changes["stream_options"] = {**self.stream_options, "include_usage": True}
        body = self.body.with_fields(changes)
        head = (
            f"POST {endpoint.base_path}{self.route.path} HTTP/1.1\r\n"
            f"Host: {endpoint.authority}\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n"
            f"X-Request-Id: {self.id}\r\n\r\n"
        )
        return head.encode(), body
