"""Token counts for an answer that no one engine saw whole: an engine's if possible, else ours."""

from __future__ import annotations

from collections.abc import Collection

import msgspec

from dprouter.engine.endpoint import Endpoint
from dprouter.engine.probes import Probes
from dprouter.gateway.bodies.body import Body
from dprouter.gateway.bodies.prompt import read_prompt
from dprouter.gateway.call import Call
from dprouter.gateway.resume import LIMITS
from dprouter.gateway.streams.sent import Sent
from dprouter.gateway.streams.splice import Splice
from dprouter.routing.ledger import Backend

_LONGEST_MEAN_TOKEN = 8  # characters


async def count_answer(call: Call, text: str, events: int, endpoint: Endpoint | None) -> int:
    if endpoint and text and (counted := await Probes(endpoint).count_tokens(text)):
        return counted
    # An event is usually one token, but may be several.
    if text.isascii() and len(text) <= _LONGEST_MEAN_TOKEN * events:
        return min(events, len(text))
    prompt = read_prompt(Body(msgspec.json.encode({"prompt": text})), ["prompt"])
    return max(events, call.pool.estimator.estimate(prompt.measure))


async def usage_event(call: Call, sent: Sent, doubtful: Collection[Backend[Endpoint]]) -> bytes:
    """For a stream whose engine ended after its last token, but before its usage."""
    able = [b for b in call.pool.backends if b.ready and call.accepts_endpoint(b.target)]
    endpoint = min(able, key=lambda backend: backend in doubtful).target if able else None
    text = sent.text()
    answer_tokens = await count_answer(call, text, sent.text_events, endpoint)
    prompt_tokens = await _count_prompt(call, endpoint) if endpoint else None
    estimate = call.pool.estimator.estimate(call.prompt.measure)
    return Splice(sent.first, text, text, answer_tokens, ()).usage(prompt_tokens or estimate)


async def _count_prompt(call: Call, endpoint: Endpoint) -> int | None:
    """Make the same request again, unstreamed and cut to one token."""
    limits = {name: 1 for name in LIMITS if name in call.body.fields}
    changes = {"model": call.adapter or endpoint.model, "max_tokens": 1, **limits}
    dropped = ("stream", "stream_options", "min_tokens")
    kept = {name: value for name, value in call.body.fields.items() if name not in dropped}
    return await Probes(endpoint).count_prompt(call.route.path, msgspec.json.encode(kept | changes))
