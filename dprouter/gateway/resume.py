"""How to ask another replica for the rest of an answer, and when that isn't safe."""

from __future__ import annotations

from typing import Any

import msgspec

from dprouter.engine.endpoint import Endpoint
from dprouter.engine.profile import Wire
from dprouter.engine.spec import ReplicaSpec
from dprouter.gateway.bodies.body import Body
from dprouter.gateway.call import Call
from dprouter.gateway.streams.sent import Sent

# A grammar would start again from its beginning.
_GRAMMARS = ("structured_outputs", "grammar", "json_schema", "regex", "ebnf", "structural_tag")
LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")


def obstacle_to_resuming(call: Call, sent: Sent) -> str | None:
    body = call.body
    sent.text()
    if not call.route.is_completion:
        return "only chat and text completions can be"
    if sent.obstacle:
        return sent.obstacle
    if call.choices > 1 or body.get("use_beam_search", bool):
        return "it has several choices"
    grammars = (name for name in body.fields if name in _GRAMMARS or name.startswith("guided_"))
    response_type = (body.get("response_format", dict) or {}).get("type", "text")
    if response_type != "text" or any(body.get(name, object) for name in grammars):
        return "it is structured output"
    if body.get("tool_choice", object) not in (None, "auto", "none"):
        return "a tool call was required"
    if body.get("echo", bool):
        return "it echoes its prompt"
    if not _is_chat(call):
        return None if _text_prompt(body) is not None else "its prompt is not text"
    last = _last_message(body)
    if last.get("role") == "assistant" and not isinstance(last.get("content"), str):
        return "its last message can't be extended"
    if body.get("add_generation_prompt", bool) is False and not _client_continues(body):
        return "it has no assistant turn to extend"
    return None


def can_continue(call: Call, began_on: ReplicaSpec, candidate: ReplicaSpec) -> bool:
    able = not _is_chat(call) or candidate.profile.wire.continues_chat is not None
    return able and candidate.weights == began_on.weights


def why_no_heir(call: Call, began_on: ReplicaSpec) -> str:
    if can_continue(call, began_on, began_on):
        return "no replica with the same weights can continue it"
    return f"its engine ({began_on.profile.name}) can't continue a chat message"


def kept_text(call: Call, text: str) -> str:
    """What the next replica is told has been said.

    Chat templates may trim trailing whitespace, and it may tokenize differently on its own, so the
    model is left to write it again.
    """
    return text.rstrip() if _is_chat(call) else text


def continuation(call: Call, endpoint: Endpoint, text: str, tokens: int) -> dict[str, Any] | None:
    """Return the fields to change in the request, or None if its tokens are used up."""
    body, wire = call.body, endpoint.wire
    limits = {name: limit for name in LIMITS if (limit := body.get(name, int) or 0) > 0}
    if not _is_chat(call) and wire.default_text_tokens and body.fields.keys().isdisjoint(LIMITS):
        limits["max_tokens"] = wire.default_text_tokens
    changes: dict[str, Any] = {name: limit - tokens for name, limit in limits.items()}
    if any(left <= 0 for left in changes.values()):
        return None
    if least := body.get("min_tokens", int):
        changes["min_tokens"] = max(least - tokens, 0)
    if not _is_chat(call):
        return changes | {"prompt": f"{_text_prompt(body)}{text}"}
    return changes | _chat_so_far(body, wire, text) if text else changes


def _chat_so_far(body: Body, wire: Wire, text: str) -> dict[str, Any]:
    messages: list[Any] = body.get("messages", list[msgspec.Raw]) or []
    last = _last_message(body)
    if last.get("role") == "assistant" and (not wire.continues_chat or _client_continues(body)):
        messages[-1] = last | {"content": last["content"] + text}
    else:
        messages.append({"role": "assistant", "content": text})
    return {"messages": messages, **(wire.continues_chat or {})}


def _is_chat(call: Call) -> bool:
    return "messages" in call.route.prompt_fields


def _client_continues(body: Body) -> bool:
    return bool(body.get("continue_final_message", bool))


def _last_message(body: Body) -> dict[str, Any]:
    try:
        last = msgspec.json.decode((body.get("messages", list[msgspec.Raw]) or [])[-1])
    except (IndexError, ValueError, RecursionError):
        return {}
    return last if isinstance(last, dict) else {}


def _text_prompt(body: Body) -> str | None:
    batch_of_one = body.get("prompt", tuple[str])
    return batch_of_one[0] if batch_of_one else body.get("prompt", str)
