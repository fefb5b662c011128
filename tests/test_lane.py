"""The fast lane must be invisible. An engine's reads are fed by hand, to choose where they fall."""

import json
from itertools import pairwise
from types import SimpleNamespace

import h11
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dprouter.gateway.http.connection import Connection as ClientConnection
from dprouter.gateway.http.request import Request
from dprouter.gateway.streams.downstream import ClientStream
from dprouter.gateway.streams.events import EventFilter
from dprouter.gateway.streams.pipe import Pipe
from dprouter.gateway.streams.sent import Sent, TextBudget
from dprouter.routing.demand import Demand
from dprouter.routing.ledger import Backend, Lease
from dprouter.upstream import Connection
from tests.test_events import WIRE, body_of, name_of

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
RECORDINGS = sorted([*WIRE.glob("*/chat_stream.http"), *WIRE.glob("*/completions_stream.http")])
SHAPES = [
    b'data: {"id":"a","choices":[{"delta":{"content":%b},"finish_reason":null}]}\n\n',
    b'data: {"id":"b","choices":[{"delta":{"content":%b},"finish_reason":null}]}\n\n',
    b'data: {"choices": [{"finish_reason": null, "delta": {"content": %b}}], "id": "a"}\n\n',
    b'data: {"id":"a","choices":[{"delta":{"content":%b},"finish_reason":"stop"}]}\n\n',
    # These two begin and end as the first does.
    b'data: {"id":"a","choices":[{"delta":{"content":%b,"reasoning":"r"},'
    b'"finish_reason":null}]}\n\n',
    b'data: {"id":"a","choices":[{"delta":{"content":%b},"finish_reason":"abort"},'
    b'{"delta":{"content":"x"},"finish_reason":null}]}\n\n',
    b": %b\n\n",
]


class Transport:
    written, is_reading = b"", True

    def write(self, data):
        self.written += data

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    def is_closing(self):
        return False


class Rig:
    """One stream, from an engine's connection to a client's."""

    def __init__(self, *, has_lane=True):
        server = SimpleNamespace(clock=lambda: 0, date="today", connections=set())
        self.client, self.engine = ClientConnection(server), Connection({})
        for connection in self.client, self.engine:
            connection.connection_made(Transport())
        request = Request(self.client, "POST", "/", "", {}, True, True)
        endpoint = SimpleNamespace(renames=not has_lane, rename=lambda events: events)
        self.stream, self.sent = ClientStream(request, "id", ()), Sent(TextBudget())
        self.lease = Lease(Backend("m-0", endpoint), Demand(1, 1), 0)
        self.events, self.parsed = EventFilter(choices=2, keep_usage=True), 0
        pacer = SimpleNamespace(should_pause=lambda now: False)
        parts = self.engine, self.events, None, self.stream, self.sent, self.lease, pacer
        self.pipe = Pipe(*parts, self.lease.first_token)
        self.engine.send([], self)
        self.engine.data_received(HEAD)

    def on_head(self, status, headers):
        assert status == 200

    def on_data(self, data):
        self.parsed += 1
        self.pipe.feed(data)

    def read(self, reads):
        for data in reads:
            self.engine.data_received(data)
        return self

    def outcome(self):
        """What the client, the ledger and a resume know at the end."""
        self.pipe.close()
        self.stream.finish(b"")
        reader, body = h11.Connection(h11.CLIENT), b""
        reader.send(h11.Request(method="GET", target="/", headers=[("Host", "x")]))
        reader.receive_data(self.client.transport.written)
        assert reader.next_event().status_code == 200
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            body += event.data
        for_resume = self.sent.text(), self.sent.obstacle or self.sent.text_events
        return body, self.lease.generated, self.events.complete, bool(self.events.error), for_resume


def in_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def token(text):
    return in_chunk(SHAPES[0] % json.dumps(text).encode())


texts = st.sampled_from(['"', "\\", '\\"', "[DONE]", "error", "\n\n", " and", ""]) | st.text()
shapes = st.sampled_from(SHAPES[:1] * 12 + SHAPES)
streams = st.lists(st.tuples(shapes, texts, st.booleans()), max_size=25)
cuts = st.sets(st.integers(1, 2000), max_size=3)


@settings(max_examples=400)
@example([(SHAPES[3], "a", False)] * 2, set(), set(), 1)
@given(streams, cuts, cuts, st.sampled_from([1, 1, 3]))
async def test_it_changes_nothing_wherever_reads_end(stream, chunk_cuts, read_cuts, merged):
    def cut(pieces, extra, every=1):
        whole, ends = b"".join(pieces), [len(b"".join(pieces[:n])) for n in range(len(pieces))]
        parts = (whole[a:b] for a, b in pairwise([*sorted({0, *ends[::every], *extra}), None]))
        return list(filter(None, parts))

    events = [shape % json.dumps(t, ensure_ascii=escaped).encode() for shape, t, escaped in stream]
    reads = cut(list(map(in_chunk, cut(events, chunk_cuts))), read_cuts, merged)
    assert Rig().read(reads).outcome() == Rig(has_lane=False).read(reads).outcome()


@pytest.mark.parametrize("path", RECORDINGS, ids=name_of)
async def test_real_engines_tokens_take_it(path):
    reads = [in_chunk(event + b"\n\n") for event in body_of(path).split(b"\n\n") if event]
    rig = Rig().read(reads)
    assert rig.parsed < len(reads)
    assert rig.outcome() == Rig(has_lane=False).read(reads).outcome()


async def test_a_chunk_inside_a_chunk_is_not_taken_for_one():
    outer = in_chunk(SHAPES[0] % b'"a"' + token("b") + b"\n\n")
    reads = outer.partition(token("b"))
    assert Rig().read(reads).outcome() == Rig(has_lane=False).read(reads).outcome()


async def test_a_client_that_falls_behind_stops_the_engines_reads():
    rig = Rig().read([token("a")] * 3)
    rig.client.pause_writing()
    assert not rig.engine.transport.is_reading
    rig.client.resume_writing()
    assert rig.engine.transport.is_reading


async def test_its_text_counts_against_the_budget_while_it_runs():
    rig = Rig().read([token("a" * 500)] + [token("a" * 500) * 10] * 900)
    assert rig.sent.obstacle == "it was too long to keep"
