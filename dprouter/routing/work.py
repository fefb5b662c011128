"""The unit of work, which is one prompt token read at the start of a prompt, and its measurement.

The exchange rates are those of a model of about 8B on a data-centre GPU. They change little from
one set-up to the next, because each is a ratio, and routing needs them only roughly.
"""

from __future__ import annotations

STEP = 200  # a decoding step, which reads all the weights
CONTEXT = 0.0016  # attending to one token of context, in each step
_ATTENTION_DOUBLES_AT = 25_000  # tokens into a prompt, where a token costs twice as much
_DEEPEST = 200_000  # or the square would blow up an estimate that is already too high


def prefill_work(prompt_tokens: int, cached_tokens: float, prompts: int = 1) -> int:
    mean_position = min((prompt_tokens + cached_tokens) / 2 / prompts, _DEEPEST)
    return int((prompt_tokens - cached_tokens) * (1 + mean_position / _ATTENTION_DOUBLES_AT)) + 1


class Rate:
    """Work per second, over about the last `memory` seconds that were measured."""

    __slots__ = ("_memory", "_work", "samples", "seconds", "value")

    def __init__(self, guess: float, memory: float) -> None:
        self._memory = memory
        self._work = self.seconds = 0.0
        self.samples = 0
        self.value = guess

    def add(self, work: float, seconds: float) -> None:
        # Fast samples fade by their number, or one slow spell would outweigh them for ever.
        kept = min(self._memory / (self._memory + seconds), 0.98)
        self._work = self._work * kept + work
        self.seconds = self.seconds * kept + seconds
        self.samples += 1
        if self.seconds > 0:
            self.value = self._work / self.seconds
