"""What the watches over a serving engine share. Each runs until it raises the engine's failure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.runs import Engine
from dprouter.fleet.site import Site
from dprouter.routing.ledger import Backend


@dataclass
class Watch:
    _engine: Engine
    _backend: Backend[Endpoint]
    _site: Site
    _doubt: Callable[[str, bool], None]  # while any reason holds, the replica is `suspect`
