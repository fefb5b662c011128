"""Turns a log of any size and wrapping into overlapping windows of what the engine itself said."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

BEHIND = 2048  # the context that a window keeps before and after its own stretch
AHEAD = 1024
_BLOCK = 256 * 1024

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_JSON_LINE = re.compile(rb'\n\{"[^\n]*')

# A quoted value. One that is properly closed may have been wrapped; any other ends with its line.
_QUOTED = rb"""(s?["']?\ ?[:=]\ ?\[?) (?:
    (?P<closed> '(?:[^'\\]++|\\.)*+'(?![\w/]) | "(?:[^"\\]++|\\.)*+"(?![\w/]) )
    | (?P<open> ["'] ) [^\n]*+ )"""
# One expression for each key, since a literal start makes the search many times faster.
# "rompt" is for both "prompt" and "Prompt".
_ECHOES = [
    re.compile(b"(%s)%s" % (key, _QUOTED), re.VERBOSE | re.DOTALL)
    for key in (b"rompt", b"content", b"text", b"input", b"output", b"input_value")
]


class Window(NamedTuple):
    """The windows' own stretches, `text[start:end]`, together cover the log."""

    text: bytes
    start: int
    end: int


class _JsonRecord(msgspec.Struct):
    """A line of Docker's json-file driver, or of a structured logger."""

    log: str = ""
    level: str = ""
    levelname: str = ""
    message: str = ""
    msg: str = ""
    exc_info: str | None = None
    exception: str | None = None


_decode_record = msgspec.json.Decoder(_JsonRecord).decode


def windows(chunks: Iterable[bytes]) -> Iterator[Window]:
    tail = b""
    for block in _blocks(chunks):
        unwrapped = _JSON_LINE.sub(_unwrap, b"\n" + block)[1:]
        text = _without_echoes(_COLOUR.sub(b"", tail + unwrapped))
        yield Window(text, max(len(tail) - AHEAD, 0), len(text) - AHEAD)
        tail = text[-(BEHIND + AHEAD) :]
    yield Window(tail, max(len(tail) - AHEAD, 0), len(tail))


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks of a bounded size, which end with a line where they can."""
    pending = bytearray()
    for chunk in chunks:
        for at in range(0, len(chunk), _BLOCK):
            # Without its zeros and its byte-order mark, ASCII in UTF-16 is plain ASCII.
            pending += chunk[at : at + _BLOCK].translate(None, b"\0\xfe\xff").replace(b"\r", b"\n")
            while len(pending) >= _BLOCK:
                cut = pending.rfind(b"\n", 0, _BLOCK) + 1 or _BLOCK
                yield bytes(pending[:cut])
                del pending[:cut]
    yield bytes(pending)


def _unwrap(line: re.Match[bytes]) -> bytes:
    try:
        record = _decode_record(line[0])
    except (ValueError, RecursionError, msgspec.DecodeError):
        return line[0]
    if record.log:
        return b"\n" + record.log.rstrip("\r\n").encode()
    if message := record.message or record.msg:
        level = (record.level or record.levelname).upper()
        lines = f"{message}\n{record.exc_info or record.exception or ''}".splitlines()
        return "".join(f"\n{level} {text}" for text in lines).encode()
    return line[0]


def _without_echoes(text: bytes) -> bytes:
    """Empty the prompts and answers that the log repeats: a client may write anything in them."""

    def empty(echo: re.Match[bytes]) -> bytes:
        # A value that runs past the block keeps its opening quote, to go on in the next window.
        unfinished = echo["open"] and echo.end() == len(text)
        return echo[1] + echo[2] + (echo["open"] if unfinished else b"''")

    for pattern in _ECHOES:
        text = pattern.sub(empty, text)
    return text
