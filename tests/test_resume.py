import json

import openai
import pytest

from dprouter.gateway.streams.sent import Sent, TextBudget
from dprouter.gateway.streams.splice import Splice
from tests.support.gateway import HELLO, events_of, standin, text_of, until
from tests.support.standin import answer, render

COUNTED = {"stream_options": {"include_usage": True}}


@pytest.fixture
def interrupted():
    """Stream from a pool, end the replica after five words, and return the client's events."""

    def run(gateway, how, path="/v1/chat/completions", **fields):
        directions = {"hold_at": 5} | fields.pop("standin", {})
        with gateway.stream(path, standin=directions, **fields) as reply:
            events, seen = events_of(reply.iter_lines()), []
            while len(text_of(seen).split()) < 5:
                seen.append(next(events))
            victim = reply.headers["x-dprouter-replica"]
            for replica in gateway.replicas():
                if replica["id"] != victim:
                    gateway.engine(replica["id"]).set(released=True)
            how(gateway.engine(victim))
            return [*seen, *events]

    return run


def kill(engine):
    engine.process.kill()


def fault(kind):
    return lambda engine: engine.set(next_fault=kind, released=True)


@pytest.mark.parametrize(
    ("dialect", "how"),
    [
        ("vllm", kill),
        ("vllm", lambda engine: engine.process.terminate()),
        ("vllm", lambda engine: engine.process.children()[0].kill()),
        ("vllm", fault("error")),
        ("vllm", fault("reset")),
        ("llamacpp", fault("half_event")),
    ],
)
def test_the_client_sees_one_whole_stream(serve, interrupted, dialect, how):
    gateway = serve(standin("--core", "--dialect", dialect, engine=dialect, replicas=2))
    *events, done = interrupted(gateway, how, max_tokens=12, **COUNTED)
    assert (text_of(events), done) == (answer(HELLO, 12), "[DONE]")
    assert len({(event["id"], event["created"]) for event in events}) == 1
    assert sum('"role"' in json.dumps(event) for event in events) == 1
    prompt = len(render(HELLO).split())
    usage = {"prompt_tokens": prompt, "completion_tokens": 12, "total_tokens": prompt + 12}
    assert events[-1]["usage"] == usage
    until(gateway.is_idle)


def test_a_text_completion_keeps_the_engines_default_length(serve, interrupted):
    gateway = serve(standin("--dialect", "transformers", replicas=2))
    assert text_of(interrupted(gateway, kill, "/v1/completions", prompt="Once")) == answer(
        "Once", 16
    )


def test_the_clients_own_prefill_is_extended(serve, interrupted):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    events = interrupted(serve(standin(replicas=2)), kill, messages=messages, max_tokens=9, **flags)
    assert text_of(events) == answer(render(messages, continues=True), 9)


def test_a_stream_survives_death_after_death_of_the_only_replica(serve):
    gateway = serve(standin())
    with gateway.stream(max_tokens=150, standin={"hold_at": 60}) as reply:
        for count in range(2):
            until(
                lambda n=count: gateway.replica()["restarts"] == n and gateway.replica()["requests"]
            )
            until(lambda: gateway.engine()["words"] > 60)
            gateway.engine().process.kill()
        assert text_of(events_of(reply.iter_lines())) == answer(HELLO, 150)
    assert gateway.replica()["restarts"] == 2


@pytest.mark.parametrize("when", [5, "usage"])
def test_a_death_at_the_very_end_still_ends_properly(serve, when):
    gateway = serve(standin(replicas=2))
    pid = gateway.replica("m-0")["pid"]
    for _ in range(2):
        directions = {"fault": [when, "reset"], "only_on": pid}
        with gateway.stream(max_tokens=5 + (when == 5), standin=directions, **COUNTED) as reply:
            *_, finish, usage, done = events_of(reply.iter_lines())
        assert (finish["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert usage["usage"]["completion_tokens"] == 5 + (when == 5)
        assert usage["usage"]["prompt_tokens"] == len(render(HELLO).split())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"n": 2}, "several choices"),
        ({"response_format": {"type": "json_object"}}, "structured output"),
        ({"guided_regex": "w.*"}, "structured output"),
        ({"standin": {"delta": {"tool_calls": [{"index": 0}]}}}, "tool call"),
        ({"standin": {"delta": {"reasoning": "Hm."}}}, "reasoning"),
    ],
)
def test_what_cannot_be_resumed_ends_in_an_error(serve, interrupted, fields, reason):
    events = interrupted(serve(standin(replicas=2)), kill, **fields)
    assert reason in events[-1]["error"]["message"]
    assert text_of(events) == answer(HELLO, 5)


@pytest.mark.parametrize("other", [{"model": "org/other"}, {"engine": "lmdeploy"}])
def test_only_the_same_weights_on_an_able_engine_continue(serve, other):
    gateway = serve(standin(policy="round_robin"), standin(policy="round_robin", **other))
    with gateway.openai() as client:
        gateway.command("drain", "m-1")
        chunks = client.chat.completions.create(
            model="m", messages=HELLO, stream=True, extra_body={"standin": {"hold_at": 5}}
        )
        gateway.command("restart", "m-1")
        engine = gateway.engine("m-0")
        gateway.write_config({"models": [standin(**other)], "timeouts": {"drain": 0}})
        assert gateway.command("reload").returncode == 0
        with pytest.raises(openai.APIError, match="same weights"):
            list(chunks)
    until(lambda: not engine.process.is_running())


def test_an_engine_that_cannot_continue_a_chat_is_named(serve):
    gateway = serve(standin(engine="lmdeploy", replicas=2))
    with gateway.stream(standin={"fault": [3, "reset"]}) as reply:
        *_, last = events_of(reply.iter_lines())
    assert "its engine (lmdeploy) can't continue a chat" in last["error"]["message"]


def event(**delta):
    return b"data: %b\n\n" % json.dumps({"id": "a", "choices": [{"delta": delta}]}).encode()


def spliced(said, pieces, stops=()):
    splice = Splice(event(role="assistant"), said, said.rstrip(), 3, stops)
    sent = b"".join(splice.feed(event(content=piece)) for piece in pieces)
    return text_of(events_of(sent.decode().splitlines())), splice.stopped


@pytest.mark.parametrize(
    ("said", "pieces", "rest"),
    [("a\n\n", ["\n\n", "b"], "b"), ("a\n", ["\n\n", "b"], "\nb"), ("a ", ["b", " c"], "b c")],
)
def test_whitespace_at_the_join_is_neither_lost_nor_doubled(said, pieces, rest):
    assert spliced(said, pieces) == (rest, False)


def test_a_stop_across_the_join_is_honoured():
    assert spliced("THE E", ["N", "D", " more"], ["END"]) == ("", True)
    assert spliced("THE E", ["N", "VY", "!"], ["END"]) == ("NVY!", False)


def test_kept_text_is_capped_and_given_back():
    budget = TextBudget()
    budget.left = 50_000
    first, second = Sent(budget), Sent(budget)
    for sent in (first, second):
        for _ in range(300):
            sent.add(event(content="data: " * 20) + b": comment\n\n")
    assert (first.text(), first.obstacle) == ("data: " * 6000, None)
    assert "too long" in second.obstacle
    first.forget()
    assert budget.left == 50_000


def test_a_stream_that_breaks_every_engine_is_given_up(serve):
    with serve(standin(replicas=2)).stream(
        max_tokens=500, standin={"fault": [1, "error"]}
    ) as reply:
        *events, last = events_of(reply.iter_lines())
    assert (text_of(events), "error" in last) == (answer(HELLO, 11), True)
