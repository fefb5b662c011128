"""Where a running engine is, and how to talk to it."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from dprouter.fleet.inquest import Inquest
from dprouter.fleet.plan import ReplicaSpec


class Address(NamedTuple):
    host: str
    port: int
    tls: bool


class Endpoint:
    def __init__(self, spec: ReplicaSpec, url: str, model: str, key: str | None) -> None:
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        self.url = url
        self.address = Address(parts.hostname or "", parts.port or (443 if tls else 80), tls)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        named = {"Host": parts.netloc, **self.headers}
        self.header_lines = "".join(f"{name}: {value}\r\n" for name, value in named.items())
        self.base_path = parts.path
        self.spec = spec
        self.wire = spec.profile.wire
        self.name = spec.entry.name  # what clients call the model
        self.model = model  # what the engine calls it
        self.exposition = ""  # its own metrics, as last scraped
        self.inquest = Inquest()

    def rename(self, reply: bytes) -> bytes:
        """Put the clients' name for the model in a reply, where the engine used another."""
        if self.model == self.name and self.wire.takes_name:
            return reply
        return self._model_field.sub(self._public_model_field, reply)

    @functools.cached_property
    def _model_field(self) -> re.Pattern[bytes]:
        model = re.escape(msgspec.json.encode(self.model)[1:-1])
        return re.compile(rb'"model": ?"%b(?:@[^"]*)?"' % model)

    @functools.cached_property
    def _public_model_field(self) -> bytes:
        return b'"model":' + msgspec.json.encode(self.name).replace(b"\\", b"\\\\")
