"""Parses large bodies in a second process. A thread wouldn't do: the parser holds the GIL."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from dprouter.gateway.bodies.body import Body, Spans
from dprouter.gateway.bodies.form import find_parts
from dprouter.gateway.bodies.prompt import Prompt, read_prompt
from dprouter.gateway.errors import ApiError
from dprouter.routing.prefix import ENDS

LARGE = 512 * 2**10  # bytes; the worst JSON of this size takes milliseconds to parse

# The fields that are decoded on the event loop for every call.
_SETTINGS = (
    *("model", "previous_response_id", "cache_salt", "stream", "stream_options", "n"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)


class Outline(NamedTuple):
    spans: Spans
    digest: bytes
    prompt: Prompt


def outline(data: bytes, prompt_fields: Sequence[str], boundary: str | None) -> Outline:
    """Outline a form if there is a `boundary`, or else JSON."""
    body = Body(b"{}" if boundary else data)
    if boundary:
        spans = find_parts(data, boundary)
    else:
        spans, at = {}, 0
        for name, value in body.fields.items():
            spans[name] = span = _locate(memoryview(value), data, at)
            at = span.stop
    if sum(map(len, spans)) > LARGE:
        raise ApiError(400, "The names of the body's fields are too long.", "field_too_long")
    for name in _SETTINGS:
        if name in spans and spans[name].stop - spans[name].start > LARGE:
            raise ApiError(400, f"`{name}` is longer than {LARGE} bytes.", "field_too_long")
    prompt = read_prompt(body, prompt_fields)
    text = prompt.text[: ENDS[-1]]  # routing looks no further
    prompt = prompt._replace(text=text, omitted=len(prompt.text) - len(text))
    return Outline(spans, hashlib.sha256(data).digest(), prompt)


def _locate(value: memoryview, data: bytes, likely_after: int) -> slice:
    """Find bytes that equal `value`. Any such will do, as JSON is never edited in place."""
    start = data.find(value[:256], likely_after)
    if start < 0 or not data.startswith(value, start):
        start = data.find(value)
    return slice(start, start + len(value))


class Outliner:
    """The process starts with the first large body, and ends when its input does."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "outliner")  # gives it one body at a time
        self._process: subprocess.Popen[bytes] | None = None

    async def outline(
        self, data: memoryview, prompt_fields: Sequence[str], boundary: str | None
    ) -> Outline:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._ask, data, prompt_fields, boundary)

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if process := self._process:
            process.kill()
        await asyncio.to_thread(self._thread.shutdown)
        self._stop()

    def _ask(self, data: memoryview, prompt_fields: Sequence[str], boundary: str | None) -> Outline:
        try:
            process = self._running()
            assert process.stdin
            assert process.stdout
            pickle.dump((len(data), prompt_fields, boundary), process.stdin)
            process.stdin.write(data)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            message = "The process that parses large bodies failed. Memory may be short."
            raise ApiError(503, message, "overloaded", retry_after=1) from None
        if isinstance(reply, Outline):
            return reply
        raise ApiError(*reply)

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the gateway, which drains first
            )
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def serve() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    questions, replies = sys.stdin.buffer, sys.stdout.buffer
    while True:
        try:
            size, prompt_fields, boundary = pickle.load(questions)
        except EOFError:
            return
        try:
            pickle.dump(outline(questions.read(size), prompt_fields, boundary), replies)
        except ApiError as error:
            pickle.dump((error.status, error.message, error.fields["code"]), replies)
        replies.flush()
