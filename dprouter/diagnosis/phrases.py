"""Finds hundreds of phrases in one quick pass, whatever their case, spacing and line breaks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

_INVISIBLE = bytes(byte for byte in range(256) if not ord("!") <= byte <= ord("~"))
_SPACING = rb"[^!-~]*+"
_WILDCARD = rb".{0,160}?"
_WORD = 8  # bytes in the machine word that the sieve reads


def squeeze(text: bytes) -> bytes:
    """Only the visible ASCII, in lower case: what no paste and no terminal alters."""
    return text.translate(None, _INVISIBLE).lower()


class Phrase:
    """Literal text, in which * stands for a short stretch of anything."""

    def __init__(self, text: str) -> None:
        self.parts = squeeze(text.encode()).split(b"*")

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """Matches in lower-case text. Few are ever needed, so each is compiled on demand."""
        spaced = (_SPACING.join(re.escape(bytes([byte])) for byte in part) for part in self.parts)
        return re.compile(_WILDCARD.join(spaced), re.DOTALL)

    def may_be_in(self, squeezed: bytes) -> bool:
        return all(part in squeezed for part in self.parts)


class Sieve:
    """Rules out nearly every phrase for the price of one pass over a text.

    The text is read as machine words. A phrase that it contains begins at one of eight offsets from
    a word's edge, so for one of them all the whole words inside the phrase are words of the text.
    """

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._cuts = {phrase: _cuts(max(phrase.parts, key=len)) for phrase in phrases}
        self._wanted = {word for cuts in self._cuts.values() for cut in cuts for word in cut}

    def candidates(self, text: bytes) -> Iterator[Phrase]:
        squeezed = squeeze(text)
        present = self._wanted.intersection(_words(squeezed))
        for phrase, cuts in self._cuts.items():
            if any(map(present.issuperset, cuts)) and phrase.may_be_in(squeezed):
                yield phrase


def _cuts(part: bytes) -> list[frozenset[int]]:
    return [frozenset(_words(part[offset:])) for offset in range(_WORD)]


def _words(text: bytes) -> Iterable[int]:
    return memoryview(text)[: len(text) - len(text) % _WORD].cast("Q")
