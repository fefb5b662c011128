"""Who is calling."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

from dprouter.config import Config
from dprouter.gateway.allowance import Allowance
from dprouter.gateway.errors import ApiError
from dprouter.gateway.http.request import Request
from dprouter.routing.demand import Tenant

# Each step of priority gets this many times the share of the one below, which so never starves.
_PRIORITY_WEIGHT = 32.0
_PRIORITY_STEPS = 5


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    models: frozenset[str] | None = None  # the only ones that it may use
    allowance: Allowance = field(default_factory=Allowance)


_ADMIN = Caller(Tenant("admin"))
_ANONYMOUS = Caller(Tenant("anonymous"))


def _digest(key: str) -> bytes:
    """Only digests are compared, so the time that takes says nothing of a key."""
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=32).digest()


def presented_key(request: Request) -> str:
    scheme, _, token = request.header(b"authorization").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class Access:
    def __init__(self, config: Config, admin_token: str) -> None:
        self._admin = _digest(admin_token)
        self._callers: dict[bytes, Caller] = {}
        self.apply(config)

    def apply(self, config: Config) -> None:
        priorities = sorted({entry.priority for entry in config.api_keys})
        callers = {}
        for number, entry in enumerate(config.api_keys):
            step = min(priorities.index(entry.priority), _PRIORITY_STEPS)
            tenant = Tenant(entry.name or f"key-{number}", _PRIORITY_WEIGHT**step)
            known = self._callers.get(digest := _digest(entry.key))
            allowance = known.allowance if known else Allowance()  # a reload refills nothing
            allowance.limits = entry.limits
            models = None if entry.models is None else frozenset(entry.models)
            callers[digest] = Caller(tenant, models, allowance)
        self._callers = callers

    @property
    def has_keys(self) -> bool:
        """A rollback keeps the new keys, so the fleet's config can't say."""
        return bool(self._callers)

    def caller(self, request: Request) -> Caller:
        if not self._callers:
            return _ANONYMOUS
        for key in (presented_key(request), request.header(b"x-api-key")):
            if caller := self._callers.get(_digest(key)):
                return caller
        if self.is_admin(request):
            return _ADMIN
        error = ApiError(401, "A valid API key is needed.", "invalid_api_key")
        error.headers["WWW-Authenticate"] = "Bearer"
        raise error

    def is_admin(self, request: Request) -> bool:
        return _digest(presented_key(request)) == self._admin
