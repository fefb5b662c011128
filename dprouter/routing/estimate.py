"""How many tokens a prompt has, without a tokenizer."""

from __future__ import annotations

from typing import NamedTuple


class Measure(NamedTuple):
    size: int


class Estimator:
    def __init__(self) -> None:
        self._rate = 0.25

    def estimate(self, measure: Measure) -> int:
        return max(round(measure.size * self._rate), 1)

    def learn(self, measure: Measure, actual_tokens: int) -> None:
        if 0 < actual_tokens <= measure.size:
            self._rate += (actual_tokens / measure.size - self._rate) / 8
