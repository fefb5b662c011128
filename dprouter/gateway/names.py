"""From the name in a request to a pool: a model's own name, an alias, or a LoRA adapter."""

from __future__ import annotations

from typing import NamedTuple

from dprouter.fleet.controller import Fleet
from dprouter.gateway.access import Caller
from dprouter.gateway.errors import ApiError


class Model(NamedTuple):
    pool: str
    adapter: str | None = None


def models_of(fleet: Fleet, caller: Caller | None) -> dict[str, Model]:
    """Every name that the caller may use."""
    names = {
        adapter: Model(replica.spec.entry.name, adapter)
        for replica in fleet.replicas.values()
        for adapter in replica.adapters
    }
    for entry in fleet.config.models:
        names |= dict.fromkeys(entry.aliases, Model(entry.name))
    names = {name: Model(name) for name in fleet.pools} | {
        name: model for name, model in names.items() if name not in fleet.pools
    }
    if caller is None or caller.models is None:
        return names
    granted = {names[name] for name in caller.models if name in names}
    return {n: model for n, model in names.items() if {model, Model(model.pool)} & granted}


def resolve(fleet: Fleet, caller: Caller, name: str | None) -> Model:
    if name in fleet.pools and (caller.models is None or name in caller.models):
        return Model(name)
    models = models_of(fleet, caller)
    if name in models:
        return models[name]
    if not name and len({model.pool for model in models.values()}) == 1:
        return next(iter(models.values()))
    known = f"The models here are: {', '.join(models)}."
    if not name:
        raise ApiError(400, f"The request names no model. {known}", "model_required")
    if name in models_of(fleet, None):
        raise ApiError(403, f"This key may not use that model. {known}", "model_not_allowed")
    raise ApiError(404, f"There is no model {name[:200]!r}. {known}", "model_not_found")
