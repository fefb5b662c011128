"""A replica's life, as one table.

- Only a `ready` replica is given new requests.
- A `suspect` or `draining` one keeps the requests that it has.
- `waiting`, `backoff`, `stopped` and `failed` ones have no engine.
- `stopped` and `failed` last until somebody asks for a start.
- Any move that is not in the table is a bug, and raises.
"""

from __future__ import annotations

from enum import StrEnum, auto


class State(StrEnum):
    WAITING = auto()  # for its model's files, a free GPU, or its turn on a shared one
    STARTING = auto()
    READY = auto()
    SUSPECT = auto()
    DRAINING = auto()
    STOPPED = auto()
    BACKOFF = auto()
    FAILED = auto()


class Event(StrEnum):
    START = auto()
    LAUNCHED = auto()
    ANSWERED = auto()  # a warm-up request, or a health check
    MISSED_CHECK = auto()
    DRAIN = auto()
    STOP = auto()
    CRASHED = auto()
    GAVE_UP = auto()


_ENDINGS = {Event.CRASHED: State.BACKOFF, Event.GAVE_UP: State.FAILED, Event.STOP: State.STOPPED}
_SERVING = {
    Event.ANSWERED: State.READY,
    Event.MISSED_CHECK: State.SUSPECT,
    Event.DRAIN: State.DRAINING,
    **_ENDINGS,
}
_AT_REST = {Event.START: State.WAITING, Event.STOP: State.STOPPED}

TRANSITIONS: dict[State, dict[Event, State]] = {
    State.WAITING: {Event.LAUNCHED: State.STARTING, **_ENDINGS},
    State.STARTING: {Event.ANSWERED: State.READY, **_ENDINGS},
    State.READY: _SERVING,
    State.SUSPECT: _SERVING,
    State.DRAINING: {
        Event.ANSWERED: State.DRAINING,
        Event.MISSED_CHECK: State.DRAINING,
        Event.CRASHED: State.STOPPED,
        Event.GAVE_UP: State.STOPPED,
        Event.STOP: State.STOPPED,
    },
    State.BACKOFF: _AT_REST,
    State.STOPPED: _AT_REST,
    State.FAILED: _AT_REST,
}
