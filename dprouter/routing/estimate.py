"""How many tokens a prompt has, without a tokenizer.

Tokens are close to a weighted sum of a few counts, whatever the language: only the weights depend
on the tokenizer and the chat template. A Kalman filter fits them to what the engines report. It
knows which weights it is still unsure of, so the first Chinese prompt after a day of English
corrects the weight of Chinese and leaves the others alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import sqrt
from operator import mul
from typing import NamedTuple


class Measure(NamedTuple):
    """What a prompt holds, by kinds that tokenize at different rates."""

    letters: float = 0  # ASCII letters and lone spaces
    digits: float = 0
    symbols: float = 0  # punctuation, line breaks and tabs
    indents: float = 0  # pairs of spaces
    narrow: float = 0  # characters of two bytes in UTF-8: Cyrillic, Arabic, accents
    wide: float = 0  # of three or four: Chinese, Japanese, emoji
    sequences: float = 0
    messages: float = 0
    default_system: float = 0  # 1 for a chat with no system message, as templates may add one
    tool_bytes: float = 0  # apart from the text, as some templates drop tools
    tool_preamble: float = 0  # 1 if there are tools
    media: float = 0  # images, sounds and videos
    token_ids: int = 0  # exact, so it comes last and has no weight


# Tokens for one of each before any report, how far off that may be (a standard deviation), and the
# least and the most that any tokenizer or template makes of it.
_GUESS, _DOUBT, _LEAST, _MOST = zip(
    (0.2, 0.04, 0.05, 1.2),  # letters
    (0.7, 0.3, 0.0, 2.0),  # digits
    (0.6, 0.3, 0.0, 3.0),  # symbols
    (0.3, 0.7, 0.0, 3.0),  # indents
    (0.5, 0.3, 0.1, 2.5),  # narrow
    (1.0, 0.8, 0.2, 4.5),  # wide
    (1.0, 2.0, 0.0, 50.0),  # sequences
    (5.0, 3.0, 0.0, 50.0),  # messages
    (5.0, 15.0, 0.0, 2000.0),  # default_system
    (0.25, 0.15, 0.0, 1.2),  # tool_bytes
    (20.0, 50.0, 0.0, 2000.0),  # tool_preamble
    (700.0, 700.0, 0.0, 100_000.0),  # media
    strict=True,
)
_NOISE = 0.1  # how far, as a share of its tokens, a prompt strays from the best weights
_DRIFT = 0.002  # the share of its first variance that a weight regains when a report bears on it
_CLOSE_ENOUGH = 0.05
_MAX_DEVIATIONS = 3


class Estimator:
    """Estimates the prompts of one model."""

    __slots__ = ("_covariance", "_weights")

    def __init__(self) -> None:
        self._weights: list[float] = list(_GUESS)
        self._covariance = [[0.0] * len(_DOUBT) for _ in _DOUBT]
        for kind, doubt in enumerate(_DOUBT):
            self._covariance[kind][kind] = doubt**2

    def estimate(self, measure: Measure) -> int:
        return measure.token_ids or max(round(_weigh(measure, self._weights)), 1)

    def learn(self, measure: Measure, actual_tokens: int) -> None:
        """Take in the `usage.prompt_tokens` that an engine reported for a prompt."""
        if measure.token_ids or not _weigh(measure, _LEAST) < actual_tokens < _weigh(
            measure, _MOST
        ):
            return
        expected = _weigh(measure, self._weights)
        error = actual_tokens - expected
        if abs(error) <= _CLOSE_ENOUGH * actual_tokens:
            return

        covariance = self._covariance
        for kind, doubt in enumerate(_DOUBT):
            if measure[kind] and covariance[kind][kind] < doubt**2:
                covariance[kind][kind] += _DRIFT * doubt**2
        blame = [_weigh(measure, row) for row in covariance]
        variance = _weigh(measure, blame) + (_NOISE * max(expected, actual_tokens)) ** 2
        # A report that is too far off to be chance is taken as a noisy one, and moves little.
        variance *= max(abs(error) / sqrt(variance) / _MAX_DEVIATIONS, 1)
        for kind, share in enumerate(blame):
            if share:
                gain = share / variance
                weight = self._weights[kind] + gain * error
                self._weights[kind] = min(max(weight, _LEAST[kind]), _MOST[kind])
                covariance[kind] = [
                    c - gain * b for c, b in zip(covariance[kind], blame, strict=True)
                ]


def _weigh(measure: Measure, weights: Iterable[float]) -> float:
    total: float = sum(map(mul, weights, measure))
    return total
