import itertools
import shutil

import psutil
import pytest

from tests.support.gateway import events_of, text_of, until
from tests.support.gguf import smol_gguf

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH"),
]

# Reading a text back rounds differently from writing it, which can flip a close call between two
# tokens. Counting has no close calls, and shows any token that is lost or repeated.
NUMBERS = [str(number) for number in range(1, 51)]
ASK = {"role": "user", "content": "Count from 1 to 50."}
REQUESTS = {
    "/v1/completions": {"prompt": ", ".join(NUMBERS[:25]) + ","},
    "/v1/chat/completions": {
        "messages": [ASK, {"role": "assistant", "content": ", ".join(NUMBERS)}, ASK]
    },
}
# The kill comes after a few tokens, so the engine is still far from the end.
GREEDY = {"temperature": 0, "max_tokens": 128, "stream_options": {"include_usage": True}}


def text_and_counts(events):
    *_, last, done = events
    assert done == "[DONE]"
    counts = {name: last["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")}
    return text_of(events), counts


@pytest.mark.parametrize("path", REQUESTS)
def test_a_killed_llama_server_changes_nothing_in_a_greedy_answer(launch, path):
    entry = {"model": smol_gguf(), "name": "m", "gpus": "none", "max_model_len": 1024}
    gateway = launch(entry | {"replicas": 2}).ready(patience=600)
    engines = {replica["id"]: psutil.Process(replica["pid"]) for replica in gateway.replicas()}
    with gateway.stream(path, **REQUESTS[path], **GREEDY) as reply:
        undisturbed = text_and_counts(list(events_of(reply.iter_lines())))
    assert undisturbed[1]["completion"] == GREEDY["max_tokens"]
    until(gateway.is_idle)

    def attempts(replica, code):
        return gateway.metric("dprouter_requests_total", replica=replica, code=code)

    answered = {replica: attempts(replica, "200") for replica in engines}
    with gateway.stream(path, **REQUESTS[path], **GREEDY) as reply:
        victim, rest = reply.headers["x-dprouter-replica"], events_of(reply.iter_lines())
        before = list(itertools.islice(rest, 6))
        engines.pop(victim).kill()
        events = [*before, *rest]

    assert text_of(before)
    assert text_and_counts(events) == undisturbed
    assert len({event["id"] for event in events[:-1]}) == 1
    until(gateway.is_idle)
    (heir,) = engines
    assert (attempts(victim, "502"), attempts(heir, "200")) == (1, answered[heir] + 1)
