"""Where a running engine is, and how to talk to it."""

from __future__ import annotations

import dataclasses
import functools
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from dprouter.fleet.box import Box
from dprouter.fleet.inquest import Inquest
from dprouter.fleet.plan import ReplicaSpec
from dprouter.fleet.profile import Profile
from dprouter.upstream import Address


@functools.cache
def _trust(ca_file: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


class Endpoint:
    def __init__(self, spec: ReplicaSpec, url: str, model: str, key: str | None) -> None:
        parts = urlsplit(url)
        tls = _trust(spec.entry.ca_file) if parts.scheme == "https" else None
        self.url = url
        self.address = Address(parts.hostname or "", parts.port or (443 if tls else 80), tls)
        credentials = f"Authorization: Bearer {key}\r\n" if key else ""
        self.header_lines = f"Host: {parts.netloc}\r\n{credentials}"
        self.base_path = parts.path
        self.spec = spec
        self.wire = spec.profile.wire
        self.name = spec.entry.name  # what clients call the model
        self.model = model  # what the engine calls it
        self.exposition = ""  # its own metrics, as last scraped
        self.inquest = Inquest()
        self.box: Box | None = None

    def become_box(self, box: Box) -> None:
        """It has turned out to be a dprouter, which says for itself what its engines can do."""
        self.box, self.wire = box, box.wire
        profile = msgspec.structs.replace(Profile.generic(), name="dprouter", wire=self.wire)
        self.spec = dataclasses.replace(self.spec, profile=profile)

    def rename(self, reply: bytes) -> bytes:
        """Put the clients' name for the model in a reply, where the engine used another."""
        return self._model_field.sub(self._public_model_field, reply) if self.renames else reply

    @functools.cached_property
    def renames(self) -> bool:
        return self.model != self.name or not self.wire.takes_name

    @functools.cached_property
    def _model_field(self) -> re.Pattern[bytes]:
        model = re.escape(msgspec.json.encode(self.model)[1:-1])
        return re.compile(rb'"model": ?"%b(?:@[^"]*)?"' % model)

    @functools.cached_property
    def _public_model_field(self) -> bytes:
        return b'"model":' + msgspec.json.encode(self.name).replace(b"\\", b"\\\\")
