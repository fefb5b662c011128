"""Collects what a log says about each cause, in one pass and in constant memory."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from dprouter.diagnosis.catalog import catalog
from dprouter.diagnosis.lines import Line
from dprouter.diagnosis.phrases import Phrase, Sieve, squeeze
from dprouter.diagnosis.windows import Window, windows

_EXCEPTION = re.compile(rb"E(?:rror|xception)(?::|$)", re.MULTILINE)
_EXCEPTIONS_TRIED = 16  # from the end of each window
_NEARBY = 400


class Weight(enum.Enum):
    SAYS = enum.auto()
    SUGGESTS = enum.auto()
    WARNS = enum.auto()


class Signature(NamedTuple):
    cause: str
    weight: Weight


@dataclass
class Clues:
    first: dict[Signature, Line] = field(default_factory=dict)  # in the log's order
    last_exception: Line | None = None
    came_up: bool = False


class _Phrasebook:
    def __init__(self) -> None:
        known = catalog()
        self.signatures = {
            Phrase(text): Signature(cause, weight)
            for cause, entry in known.causes.items()
            for weight, texts in zip(Weight, (entry.says, entry.suggests, entry.warns), strict=True)
            for text in texts
        }
        for cause, xids in known.xids.items():
            signature = Signature(
                cause, Weight.SAYS if known.causes[cause].says else Weight.SUGGESTS
            )
            self.signatures |= {Phrase(known.xid_phrase.format(xid=xid)): signature for xid in xids}
        self.harmless = {Phrase(text) for text in known.harmless}
        self.came_up = {Phrase(text) for text in known.came_up}
        self.wrappers = [Phrase(text) for text in known.wrappers]
        self.sieve = Sieve([*self.signatures, *self.harmless, *self.came_up])


_phrasebook = cache(_Phrasebook)


def collect(chunks: Iterable[bytes]) -> Clues:
    book = _phrasebook()
    clues = Clues()
    for window in windows(chunks):
        present = list(book.sieve.candidates(window.text))
        clues.came_up |= not book.came_up.isdisjoint(present)
        clues.last_exception = _last_exception(window) or clues.last_exception

        lowered = _without(book.harmless.intersection(present), window.text.lower())
        found = [
            (*span, signature)
            for phrase in present
            if (signature := book.signatures.get(phrase)) and signature not in clues.first
            if (span := _first_complaint(phrase, signature.weight, window, lowered))
        ]
        # Of two phrases that start together, the longer knows more.
        for start, end, signature in sorted(found, key=lambda hit: (hit[0], -hit[1])):
            clues.first.setdefault(signature, Line.around(window.text, start, end))
    return clues


def _without(phrases: Iterable[Phrase], lowered: bytes) -> bytes:
    """Blot the phrases out, leaving everything else where it was."""
    for phrase in phrases:
        lowered = phrase.pattern.sub(lambda match: b"#" * len(match[0]), lowered)
    return lowered


def _first_complaint(
    phrase: Phrase, weight: Weight, window: Window, lowered: bytes
) -> tuple[int, int] | None:
    for match in phrase.pattern.finditer(lowered, window.start):
        if match.start() >= window.end:
            break
        line = Line.around(window.text, *match.span())
        if (weight is Weight.WARNS or not line.is_mild) and not line.is_source:
            return match.span()
    return None


def _last_exception(window: Window) -> Line | None:
    spans = [match.span() for match in _EXCEPTION.finditer(window.text, window.start)]
    for start, end in reversed(spans[-_EXCEPTIONS_TRIED:]):
        line = Line.around(window.text, start, end)
        if start >= window.end or line.is_mild or line.is_source:
            continue
        said = squeeze(line.before[-24:] + line.words + line.after[:_NEARBY])
        if not any(wrapper.may_be_in(said) for wrapper in _phrasebook().wrappers):
            return line
    return None
