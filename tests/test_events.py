"""Replies recorded from vLLM 0.32, llama-server b9222 and transformers 5.27."""

import json
from itertools import pairwise
from pathlib import Path

import httptools
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprouter.gateway.errors import engine_error
from dprouter.gateway.streams.events import EventFilter
from tests.support.gateway import events_of, text_of

WIRE = Path(__file__).with_name("wire")
WHOLE = [*WIRE.glob("*/chat_stream*"), *WIRE.glob("*/completions_stream*")]
CUT = [*WIRE.glob("*/stream_*sigkill*"), WIRE / "vllm/stream_sigterm.http"]


def body_of(path):
    class Reader:
        body = b""

        def on_body(self, data):
            self.body += data

    reader = Reader()
    httptools.HttpResponseParser(reader).feed_data(path.read_bytes())
    return reader.body


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def filtered(*pieces, keep_usage=False):
    events = EventFilter(choices=1, keep_usage=keep_usage)
    sent = [events.feed(piece) for piece in pieces]
    assert all(piece.endswith(b"\n\n") for piece in sent if piece)
    return events, list(events_of(b"".join(sent).decode().splitlines()))


@pytest.mark.parametrize("path", sorted(WHOLE), ids=name_of)
def test_a_whole_stream_passes_unchanged_but_for_done(path):
    events, sent = filtered(body_of(path), keep_usage=True)
    assert events.complete
    assert sent == [e for e in events_of(body_of(path).decode().splitlines()) if e != "[DONE]"]


@pytest.mark.parametrize("path", sorted(CUT), ids=name_of)
def test_no_way_of_dying_looks_like_an_end(path):
    events, sent = filtered(body_of(path))
    assert not events.complete
    assert text_of(sent)
    assert all("choices" in event for event in sent)


@given(st.sampled_from(sorted(WHOLE + CUT)), st.lists(st.integers(0, 2500)), st.booleans())
def test_any_split_of_the_bytes_gives_the_same_events(path, cuts, crlf):
    body = body_of(path).replace(b"\n", b"\r\n") if crlf else body_of(path)
    split, sent = filtered(*(body[a:b] for a, b in pairwise([0, *sorted(cuts), None])))
    whole, expected = filtered(body_of(path))
    assert (sent, split.complete, split.usage) == (expected, whole.complete, whole.usage)


def test_the_role_event_waits_for_content():
    role, content, *_ = body_of(WIRE / "vllm/chat_stream.http").split(b"\n\n")
    assert filtered(role + b"\n\n")[1] == []
    assert len(filtered(role + b"\n\n", content + b"\n\n")[1]) == 2


@pytest.mark.parametrize("text", ["error", "[DONE]", '"error": 1', '"finish_reason":"stop"'])
def test_a_models_text_is_never_taken_for_an_ending(text):
    event = b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()
    events, sent = filtered(event, event)
    assert (text_of(sent), events.error, events.complete) == (text * 2, None, False)


@pytest.mark.parametrize("path", sorted(WIRE.glob("*/err_*")), ids=name_of)
def test_every_engines_error_body_becomes_openais(path):
    error = json.loads(engine_error(body_of(path), 400).body())["error"]
    assert {"message", "type", "param", "code"} <= error.keys()
    assert any(word in error["message"].lower() for word in ("json", "tokens"))
