"""What routing needs to know of a request's prompt, read from its raw bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dprouter.gateway.body import Body
from dprouter.routing.estimate import Measure


class Prompt(NamedTuple):
    text: bytes
    measure: Measure
    sequences: int


def read_prompt(body: Body, fields: Sequence[str]) -> Prompt:
    text = b"".join([body.fields[name] for name in fields if name in body.fields])
    return Prompt(text, Measure(len(text)), 1)
