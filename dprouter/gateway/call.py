"""One call to the model API: what the client asked for, and how to put it to an engine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import msgspec

from dprouter.engine.box import OWN_ID, VIA
from dprouter.engine.endpoint import Endpoint
from dprouter.engine.spec import ReplicaSpec
from dprouter.gateway.access import Caller
from dprouter.gateway.bodies.body import Body, Buffer
from dprouter.gateway.bodies.prompt import Prompt
from dprouter.gateway.names import Model
from dprouter.gateway.routes import Route
from dprouter.routing.demand import Demand
from dprouter.routing.pool import Pool
from dprouter.routing.prefix import blocks_of
from dprouter.telemetry.trace import Trace

_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
# The engine refuses absurd figures. These only keep them out of the ledger.
_MAX_N = 1024
_MAX_ANSWER = 2**20
_RAW_FIELDS = dict[str, msgspec.Raw]


class Call:
    def __init__(
        self,
        trace: Trace,
        route: Route,
        body: Body,
        prompt: Prompt,
        caller: Caller,
        model: Model,
        pool: Pool[Endpoint],
    ) -> None:
        self.trace = trace
        self.id = trace.id
        self.route = route
        self.body = body
        self.prompt = prompt
        self.caller = caller
        self.model, self.adapter = model
        self.pool = pool
        self.via: Sequence[str] = ()  # the gateways that it has come through
        self.header_lines = ""  # the client's, to pass on
        self.accepts: Callable[[ReplicaSpec], bool] | None = None  # if not every replica will do
        self._restrictions: frozenset[Hashable] = frozenset()
        self.session = ""  # what its client calls its session
        self.stream = bool(body.get("stream", bool))
        self.stream_options: dict[str, Any] = body.get("stream_options", dict) or {}
        self.wants_usage = bool(self.stream_options.get("include_usage")) or not route.is_completion
        self.choices = prompt.sequences * _clamp(body.get("n", int) or 1, 1, _MAX_N)
        limits = (body.get(name, int) for name in _LIMITS if name in body.fields)
        self.max_tokens = _clamp(next(filter(None, limits), 0), 0, _MAX_ANSWER)

    @property
    def stops(self) -> list[str]:
        one = self.body.get("stop", str)
        return [one] if one else self.body.get("stop", list[str]) or []

    @property
    def teaches(self) -> bool:
        """Whether its usage counts the prompt that we measured, no more and no less."""
        is_follow_up = "previous_response_id" in self.body.fields
        is_pair_scoring = "documents" in self.route.prompt_fields
        return bool(self.route.prompt_fields) and not (is_follow_up or is_pair_scoring)

    @property
    def restriction(self) -> Hashable:
        """Equal for calls that the same replicas can take."""
        if not self.via:
            return self._restrictions
        boxes = (backend.target.box for backend in self.pool.backends)
        return self._restrictions, tuple(b.members for b in boxes if b and b.is_among(self.via))

    def restrict(self, key: Hashable, accepts: Callable[[ReplicaSpec], bool]) -> None:
        """Calls with the same `key` must accept the same replicas."""
        self._restrictions |= {key}
        before = self.accepts
        self.accepts = accepts if before is None else lambda spec: before(spec) and accepts(spec)

    def demand(self) -> Demand:
        prompt, generates = self.prompt, self.route.generates
        tokens = self.pool.estimator.estimate(prompt.measure)
        salt = self.body.fields.get("cache_salt", b"")
        namespace = b"%b %b" % ((self.adapter or "").encode(), salt)
        return Demand(
            prompt_tokens=tokens,
            answer_tokens=self.pool.answer_lengths.expect(self.max_tokens) if generates else 0,
            max_tokens=self.max_tokens,
            prompts=max(prompt.sequences, 1),
            answers=self.choices if generates else 0,
            streams=self.stream,
            blocks=blocks_of(prompt.text, namespace) if generates else [],
            tokens_per_byte=tokens / (len(prompt.text) + prompt.omitted + 1),
            size=self.body.size,
            tenant=self.caller.tenant,
            accepts=self.accepts_endpoint if self.accepts or self.via else None,
            restriction=self.restriction,
            session=self.session,
        )

    def accepts_endpoint(self, endpoint: Endpoint) -> bool:
        if endpoint.box and endpoint.box.is_among(self.via):
            return False
        return self.accepts is None or self.accepts(endpoint.spec)

    def encode_for(self, endpoint: Endpoint, changes: Mapping[str, Any]) -> list[Buffer]:
        """Return the HTTP request that asks `endpoint` for this, in pieces."""
        changes, model = dict(changes), self.adapter or endpoint.model
        if self.body.get("model", str) != model:
            changes["model"] = model
        if self.stream and endpoint.wire.stream_usage and not self.wants_usage:
            # Raw, because what could be decoded may yet be nested too deeply to encode here.
            options = self.stream_options and self.body.get("stream_options", _RAW_FIELDS)
            changes["stream_options"] = {**(options or {}), "include_usage": True}
        pieces = self.body.with_fields(changes) if self.route.method == "POST" else []
        via = f"{VIA}: {','.join([*self.via, OWN_ID])}\r\n" if endpoint.box else ""
        head = (
            f"{self.route.method} {endpoint.base_path}{self.route.path} HTTP/1.1\r\n"
            f"{endpoint.header_lines}{self.header_lines}{via}"
            f"Content-Type: {self.body.content_type}\r\n"
            f"Content-Length: {sum(map(len, pieces))}\r\n"
            f"X-Request-Id: {self.id}\r\n\r\n"
        )
        return [head.encode(), *pieces]


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
