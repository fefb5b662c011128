"""One call to the model API: what the client asked for, and how to put it to an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.plan import ReplicaSpec
from dprouter.gateway.access import Caller
from dprouter.gateway.body import Body
from dprouter.gateway.prompt import read_prompt
from dprouter.routing.demand import Demand
from dprouter.routing.pool import Pool
from dprouter.routing.prefix import blocks_of

# The engine refuses absurd figures. These only keep them out of the ledger.
_MAX_N = 1024
_MAX_ANSWER = 2**20


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    prompt_fields: tuple[str, ...]
    generates: bool = True
    resumes: bool = False


# Engines have routes that load weights and stop servers, so only these exact paths are forwarded.
ROUTES = (
    Route("/v1/chat/completions", ("tools", "messages"), resumes=True),
    Route("/v1/completions", ("prompt",), resumes=True),
    Route("/v1/embeddings", ("input", "messages"), generates=False),
)


class Call:
    def __init__(
        self, id: str, route: Route, body: Body, caller: Caller, model: str, pool: Pool[Endpoint]
    ) -> None:
        self.id = id
        self.route = route
        self.body = body
        self.caller = caller
        self.model = model
        self.pool = pool
        self.prompt = read_prompt(body, route.prompt_fields)
        self.stream = route.generates and bool(body.get("stream", bool))
        self.stream_options: dict[str, Any] = body.get("stream_options", dict) or {}
        self.wants_usage = bool(self.stream_options.get("include_usage"))
        self.choices = self.prompt.sequences * _clamp(body.get("n", int) or 1, 1, _MAX_N)
        limit = body.get("max_completion_tokens", int) or body.get("max_tokens", int)
        self.max_tokens = _clamp(limit or 0, 0, _MAX_ANSWER)
        self.accepts: Callable[[ReplicaSpec], bool] | None = None  # if not every replica will do

    @property
    def stops(self) -> list[str]:
        one = self.body.get("stop", str)
        return [one] if one else self.body.get("stop", list[str]) or []

    def demand(self) -> Demand:
        prompt, generates = self.prompt, self.route.generates
        tokens = self.pool.estimator.estimate(prompt.measure)
        namespace = b"%b %b" % (self.model.encode(), self.body.fields.get("cache_salt", b""))
        return Demand(
            prompt_tokens=tokens,
            answer_tokens=self.pool.answer_lengths.expect(self.max_tokens) if generates else 0,
            max_tokens=self.max_tokens,
            prompts=max(prompt.sequences, 1),
            answers=self.choices if generates else 0,
            streams=self.stream,
            blocks=blocks_of(prompt.text, namespace) if generates else (),
            tokens_per_byte=tokens / (len(prompt.text) + 1),
            size=len(self.body.data),
            tenant=self.caller.tenant,
        )

    def encode_for(self, endpoint: Endpoint, changes: Mapping[str, Any]) -> tuple[bytes, bytes]:
        """Return the head and the body of the HTTP request that asks `endpoint` for this."""
        changes = dict(changes)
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


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
