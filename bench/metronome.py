"""An engine with no model: every stream gets tokens at one fixed pace, each in its own phase."""

import asyncio
import itertools

from bench.engine_model import Hardware

_TICK = 0.001


class Metronome:
    """Takes the place of `engine_server.Engine`, and of its model. At pace 0 it answers at once."""

    hardware = Hardware(kv_tokens=10**7)
    waiting, kv_in_use, lateness = (), 0, ()

    def __init__(self, tokens_per_second):
        self.model, self.running, self.generated = self, {}, 0
        phases = round(1 / tokens_per_second / _TICK) if tokens_per_second else 0
        self._wheel = [set() for _ in range(phases)]
        self._phases = itertools.cycle(self._wheel)
        self._loop = asyncio.get_running_loop()
        self._is_ticking = False

    def submit(self, sequence):
        sequence.cached_tokens = 0
        self._advance(sequence)
        while not self._wheel and not sequence.finished:
            self._advance(sequence)
        if not sequence.finished:
            self.running[sequence] = phase = next(self._phases)
            phase.add(sequence)
            if not self._is_ticking:
                self._is_ticking = True
                self._tick(int(self._loop.time() / _TICK))

    def abort(self, sequence):
        self.running.pop(sequence, set()).discard(sequence)

    def _advance(self, sequence):
        sequence.generated += 1
        self.generated += 1
        sequence.owner()

    def _tick(self, first):
        last = int(self._loop.time() / _TICK)
        for tick in range(max(first, last + 1 - len(self._wheel)), last + 1):  # behind, it slows
            for sequence in self._wheel[tick % len(self._wheel)]:
                if not sequence.finished:
                    self._advance(sequence)
        self._is_ticking = bool(self.running)
        if self._is_ticking:
            self._loop.call_later(_TICK, self._tick, last + 1)
