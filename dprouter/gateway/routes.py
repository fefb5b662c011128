"""The routes that are forwarded.

Engines also have routes that load weights and stop servers, some under /v1. So this is an exact
allow-list, and the path that an engine is sent comes from here, never from the client.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Api(Enum):
    """The shape of a route's streams and errors."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    prompt_fields: tuple[str, ...] = ()  # in the order that a chat template puts them
    api: Api = Api.OPENAI
    method: str = "POST"
    generates: bool = False
    is_completion: bool = False  # has usage on request, and can be resumed
    runs_model: bool = True
    is_form: bool = False


CHAT = Route("/v1/chat/completions", ("tools", "messages"), generates=True, is_completion=True)
_RERANK = ("query", "documents")
_SCORE = ("text_1", "text_2", "queries", "query", "documents", "items")

ROUTES = {
    route.path: route
    for route in (
        CHAT,
        Route("/v1/completions", ("prompt",), generates=True, is_completion=True),
        Route("/v1/responses", ("tools", "instructions", "input"), Api.RESPONSES, generates=True),
        Route("/v1/messages", ("tools", "system", "messages"), Api.ANTHROPIC, generates=True),
        Route("/v1/messages/count_tokens", api=Api.ANTHROPIC, runs_model=False),
        Route("/v1/embeddings", ("input", "messages")),
        *(Route(path, _RERANK) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        *(Route(path, _SCORE) for path in ("/score", "/v1/score")),
        *(Route(path, runs_model=False) for path in ("/tokenize", "/detokenize")),
        Route("/v1/audio/transcriptions", generates=True, is_form=True),
        Route("/v1/audio/translations", generates=True, is_form=True),
    )
}


def extra_route(path: str) -> Route:
    return Route(path, ("input", "prompt", "messages", "text"))
