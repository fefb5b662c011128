"""A stand-in engine that can crash, hang and fork. It takes any engine's launch line.

Its "model" makes each word from a hash of all the text before it, so a repeated, lost or badly
continued word changes the rest of the answer, and `answer` says what the right one is.

A request's `standin` field directs that request:
    hold_at: N     wait before word N until released      delay: seconds between words
    pad: bytes     of filler in each event                fault: [N, kind], see `Engine.misbehave`
    delta: {...}   to send before the words
    only_on: pid   the other directions apply to this process alone
POST /control sets the attributes of `Engine`, and GET /control reports what it has seen.
"""

import argparse
import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

from aiohttp import web

_KNOWN_TO_TRANSFORMERS = {"model", "messages", "prompt", "stream", "stream_options", "max_tokens"}
_KNOWN_TO_TRANSFORMERS |= {"temperature", "stop", "standin"}
_REPORTED = ("active", "most_active", "cancelled", "words", "scrapes", "seen", "strays")
_REPORTED += ("health_checks",)
_STUBBORN = "trap '' TERM INT HUP; while :; do sleep 600; done"


def words_after(text):
    state = zlib.crc32(text.encode(errors="replace"))
    while True:
        word = f" w{state % 100_000}"
        state = zlib.crc32(word.encode(), state)
        yield word


def render(messages, *, continues=False):
    text = "".join(f" <{m['role']}> {m.get('content') or ''}" for m in messages)
    return text if continues else text + " <assistant> "


def answer(prompt, length):
    """The right answer to a text prompt, or to a list of messages."""
    words = words_after(prompt if isinstance(prompt, str) else render(prompt))
    return "".join(next(words) for _ in range(length))


class Failure(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Engine:
    def __init__(self, options):
        self.options = options
        self.model = options.name or options.model
        self.dialect = options.dialect
        self.health = 200
        self.health_delay = 0
        self.delay = options.delay
        self.frozen = False  # requests are accepted, and nothing comes of them
        self.released = False
        self.refuses = None  # a status for every request but the gateway's one-token probe
        self.refuses_probes = self.sends_comments = self.logs_progress = False
        self.health_checks = 0
        self.next_fault = None  # for whichever stream is about to send a word
        self.drop_reused = False  # close a kept-alive connection as a request arrives on it
        self.seen, self.connections = [], set()
        self.active = self.most_active = self.cancelled = self.words = self.scrapes = 0
        self.batch = asyncio.Semaphore(options.batch)
        self.responses, self.strays = {}, []
        self.foreign = 0  # requests from other clients, as its metrics tell
        self.core = subprocess.Popen(["sleep", "3600"]) if options.core else None
        if options.shm:
            self.segment = Path("/dev/shm", f"{options.shm}-{os.getpid()}").open("w")  # noqa: SIM115
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.bind(os.path.join(os.environ["TMPDIR"], "ipc"))
        if options.fork:
            subprocess.Popen(["sh", "-c", _STUBBORN])
            subprocess.run(["sh", "-c", f'("$0" -c "{_STUBBORN}" &)', "sh"], start_new_session=True)

    def application(self):
        app = web.Application(middlewares=[self.in_dialect], client_max_size=2**30)
        app.router.add_get("/control", self.report)
        app.router.add_post("/control", self.control)
        app.router.add_get("/health", self.check_health)
        app.router.add_get("/metrics", self.metrics)
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/chat/completions", self.complete)
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_post("/v1/responses", self.respond)
        app.router.add_route("*", "/v1/responses/{id}{rest:.*}", self.stored_response)
        app.router.add_post("/v1/messages", self.message)
        app.router.add_post("/v1/audio/{task}", self.transcribe)
        app.router.add_post("/v1/embeddings", self.embed)
        app.router.add_route("*", "/{anything:.*}", self.echo)
        return app

    @web.middleware
    async def in_dialect(self, request, handler):
        key = os.environ.get("VLLM_API_KEY")
        try:
            is_guarded = key and request.path.startswith("/v1")
            if is_guarded and request.headers.get("Authorization") != f"Bearer {key}":
                raise Failure(401, "Unauthorized")
            return await handler(request)
        except Failure as failure:
            return web.json_response(self.error(failure), status=failure.status)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            return web.json_response(self.error(Failure(400, repr(error)[:200])), status=400)

    def error(self, failure):
        if self.dialect == "transformers":
            return {"detail": failure.message}
        return {"error": {"message": failure.message, "type": "Error", "code": failure.status}}

    async def report(self, request):
        facts = {name: getattr(self, name) for name in _REPORTED}
        facts |= {
            "argv": sys.argv[1:],
            "env": dict(os.environ),
            "core": self.core and self.core.pid,
        }
        return web.json_response(facts | {"cpus": sorted(os.sched_getaffinity(0))})

    async def control(self, request):
        settings = await request.json()
        print(settings.pop("say", ""), end="", flush=True)
        for _ in range(settings.pop("flood_mib", 0)):
            sys.stdout.write(("x" * 1023 + "\n") * 1024)
        if settings.pop("compiles", False):
            (compiler := Path(os.environ["TMPDIR"], "ptxas")).symlink_to(shutil.which("sleep"))
            subprocess.Popen([compiler, "3600"])
        if "exit" in settings:
            asyncio.get_running_loop().call_later(0.01, end_process, settings.pop("exit"))
        vars(self).update(settings)
        return web.Response()

    async def check_health(self, request):
        self.health_checks += 1
        await asyncio.sleep(self.health_delay)
        return web.Response(status=self.health)

    async def metrics(self, request):
        self.scrapes += 1
        if self.logs_progress:
            print("slot update_slots: prompt processing progress, n_past = 2048", flush=True)
        waiting = max(self.active - self.options.batch, 0)
        samples = {
            "num_requests_running": self.active - waiting + self.foreign,
            "num_requests_waiting": waiting,
            "generation_tokens_total": self.words,
        }
        if self.options.kv_tokens:
            samples[f'cache_config_info{{kv_cache_size_tokens="{self.options.kv_tokens}"}}'] = 1
        return web.Response(text="".join(f"vllm:{name} {n}\n" for name, n in samples.items()))

    async def models(self, request):
        adapters = [{"id": name, "parent": self.model} for name in self.options.lora]
        return web.json_response({"data": [{"id": self.model}, *adapters]})

    async def read(self, request):
        reused = request.transport in self.connections
        self.connections.add(request.transport)
        if reused and self.drop_reused:
            request.transport.abort()
            raise asyncio.CancelledError
        raw = await request.read()
        if len(self.seen) < 200:
            self.seen.append({"body": raw[:100_000].decode(), "headers": dict(request.headers)})
        body = json.loads(raw)
        if self.refuses and (self.refuses_probes or "x-request-id" in request.headers):
            raise Failure(self.refuses, "Not now.")
        if body.get("model") not in (self.model, *self.options.lora):
            raise Failure(404, f"The model `{body.get('model')}` does not exist.")
        if self.dialect == "transformers" and (unknown := body.keys() - _KNOWN_TO_TRANSFORMERS):
            raise Failure(422, f"Unexpected fields in the request: {unknown}")
        return body

    async def embed(self, request):
        texts = (await self.read(request))["input"]
        texts = [texts] if isinstance(texts, str) else texts
        data = [{"index": i, "embedding": [float(len(t))]} for i, t in enumerate(texts)]
        usage = {"prompt_tokens": sum(len(text.split()) for text in texts)}
        return web.json_response({"model": self.model, "data": data, "usage": usage})

    async def echo(self, request):
        """Any other route, the dangerous ones too."""
        if request.method == "GET":
            raise Failure(404, "Not Found")
        self.strays.append(request.path)
        return web.json_response({"path": request.path, "body": await self.read(request)})

    async def transcribe(self, request):
        form = await request.post()
        if form.get("model") != self.model:
            raise Failure(404, "No such model.")
        checksum = zlib.crc32(form["file"].file.read())
        return web.json_response({"text": f"{request.match_info['task']} {checksum}"})

    async def respond(self, request):
        body = await self.read(request)
        earlier = body.get("previous_response_id")
        if earlier and earlier not in self.responses:
            raise Failure(404, "No such response.")
        response = {"id": f"resp_{os.urandom(8).hex()}", "object": "response", "output": []}
        self.responses[response["id"]] = response
        if not body.get("stream"):
            return web.json_response(response)
        events = [{"type": "response.created", "response": response}]
        events += [{"type": "response.output_text.delta", "delta": "Hi"}]
        events += [{"type": "response.completed", "response": response}]
        return await self.send_typed(request, body, events)

    async def stored_response(self, request):
        if request.match_info["id"] not in self.responses:
            raise Failure(404, "No such response.")
        return web.json_response(self.responses[request.match_info["id"]])

    async def message(self, request):
        usage = {"input_tokens": 3, "output_tokens": 0}
        events = [{"type": "message_start", "message": {"id": "msg", "usage": usage}}]
        events += [{"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi"}}]
        events += [
            {"type": "message_delta", "usage": {"output_tokens": 1}},
            {"type": "message_stop"},
        ]
        return await self.send_typed(request, await self.read(request), events)

    async def send_typed(self, request, body, events):
        directions = body.get("standin", {})
        applies = directions.get("only_on") in (None, os.getpid())
        cut_at = directions.get("fault", [None])[0] if applies else None
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events[:cut_at]:
            await response.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        return response

    async def tokenize(self, request):
        words = (await request.json())["prompt"].split()
        return web.json_response({"count": len(words), "tokens": list(map(len, words))})

    def prompt_of(self, body):
        if "messages" not in body:
            return body["prompt"]
        by_flag = body.get("continue_final_message") and not body.get("add_generation_prompt", True)
        by_role = self.dialect == "llamacpp" and body["messages"][-1]["role"] == "assistant"
        return render(body["messages"], continues=by_flag or by_role)

    async def complete(self, request):
        body = await self.read(request)
        if self.options.embeddings_only:
            raise Failure(400, "This model does not generate text.")
        try:
            completion = Completion(self, request, body, self.prompt_of(body))
        except (LookupError, TypeError, AttributeError) as error:
            raise Failure(400, f"Malformed request: {error!r}") from None
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            async with self.batch:
                return await (completion.stream() if body.get("stream") else completion.whole())
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled += 1
            raise asyncio.CancelledError from None
        finally:
            self.active -= 1

    def core_state(self):
        if self.core is None:
            return "S"
        return Path(f"/proc/{self.core.pid}/stat").read_text().rpartition(") ")[2][0]

    async def watch_core(self):
        """Like vLLM: a stopped core freezes the answers, and a dead one ends us with status 0."""
        while (state := self.core_state()) != "Z":
            self.frozen = state == "T"
            await asyncio.sleep(0.02)
        self.health, self.frozen = 503, False
        await asyncio.sleep(0.2)
        end_process(0)

    async def misbehave(self, kind, request, response):
        if kind == "error":
            raise Failure(500, "EngineCore encountered an issue.")
        if kind == "bad json":
            raise Failure(500, "[json.exception.type_error.302] type must be string")
        if kind == "half_event" and response:
            await response.write(b'data: {"choices":[{"delta":{"content":" hal')
        if kind in ("reset", "half_event"):
            linger = struct.pack("ii", kind == "reset", 0)
            sock = request.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            request.transport.close()
            raise asyncio.CancelledError
        print(kind, flush=True)  # anything else is its last words
        end_process(1)


class Completion:
    def __init__(self, engine, request, body, prompt):
        self.engine, self.request, self.body, self.prompt = engine, request, body, prompt
        self.is_chat = "messages" in body
        directions = body.get("standin", {})
        self.directions = directions if directions.get("only_on") in (None, os.getpid()) else {}
        self.limit = int(body.get("max_completion_tokens") or body.get("max_tokens") or 16)
        self.head = {"id": f"cmpl-{os.urandom(6).hex()}", "created": int(time.time())}
        self.head["model"] = engine.model + ("@main" if engine.dialect == "transformers" else "")
        self.response, self.count, self.finish_reason = None, 0, "length"
        if len(prompt.split()) > engine.options.context:
            raise Failure(400, "The prompt is longer than the context.")

    async def generate(self):
        engine, directions, words = self.engine, self.directions, words_after(self.prompt)
        while self.count < self.limit:
            held = directions.get("hold_at") == self.count
            while engine.frozen or (held and not engine.released and engine.health == 200):
                if engine.sends_comments and self.response:
                    await self.response.write(b":\n\n")
                await asyncio.sleep(0.01)
            if engine.core and engine.health == 503:
                await engine.misbehave("error", self.request, self.response)
            if directions.get("fault", [None])[0] == self.count:
                await engine.misbehave(directions["fault"][1], self.request, self.response)
            if engine.next_fault and self.response:
                kind, engine.next_fault = engine.next_fault, None
                await engine.misbehave(kind, self.request, self.response)
            await asyncio.sleep(directions.get("delay", engine.delay))
            word = next(words)
            self.count += 1
            engine.words += 1
            if word in (self.body.get("stop") or ()):
                self.finish_reason = "stop"
                return
            yield word

    @property
    def usage(self):
        counts = {"prompt_tokens": len(self.prompt.split()), "completion_tokens": self.count}
        return counts | {"total_tokens": sum(counts.values())}

    async def whole(self):
        text = "".join([word async for word in self.generate()])
        said = (
            {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        )
        choice = {"index": 0, **said, "finish_reason": self.finish_reason}
        return web.json_response(self.head | {"choices": [choice], "usage": self.usage})

    async def stream(self):
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await self.response.prepare(self.request)
        says_done = self.engine.dialect != "transformers"
        try:
            if self.is_chat:
                await self.send_choice({"delta": {"role": "assistant", "content": ""}})
            if "delta" in self.directions:
                await self.send_choice({"delta": self.directions["delta"]})
            async for word in self.generate():
                await self.send_choice(
                    {"delta": {"content": word}} if self.is_chat else {"text": word}
                )
            nothing = {"delta": {}} if self.is_chat else {"text": ""}
            await self.send_choice(nothing | {"finish_reason": self.finish_reason})
            if self.directions.get("fault", [None])[0] == "usage":
                await self.engine.misbehave(
                    self.directions["fault"][1], self.request, self.response
                )
            if (self.body.get("stream_options") or {}).get("include_usage"):
                await self.send(self.head | {"choices": [], "usage": self.usage})
        except Failure as failure:
            await self.send(self.engine.error(failure) if says_done else {"error": failure.message})
        await self.response.write_eof(b"data: [DONE]\n\n" if says_done else b"")
        return self.response

    async def send_choice(self, choice):
        filler = {"pad": "." * self.directions["pad"]} if "pad" in self.directions else {}
        await self.send(
            self.head | {"choices": [{"index": 0, "finish_reason": None} | choice]} | filler
        )

    async def send(self, event):
        await self.response.write(b"data: %b\n\n" % json.dumps(event, separators=",:").encode())


def end_process(status):
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


def parse_options():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", "--server-port", type=int, required=True)
    parser.add_argument("--name", "--served-model-name", "--alias", "--model-name")
    parser.add_argument("--dialect", default="vllm")
    parser.add_argument("--context", "--max-model-len", type=int, default=10**9)
    parser.add_argument("--lora", action="append", default=[])
    parser.add_argument("--kv-tokens", type=int)
    parser.add_argument("--batch", type=int, default=10**9, help="how many answers at once")
    parser.add_argument("--delay", type=float, default=0)
    parser.add_argument("--embeddings-only", action="store_true")
    parser.add_argument("--core", action="store_true", help="generate in a child, like vLLM")
    parser.add_argument("--fork", action="store_true", help="leave children that are hard to kill")
    parser.add_argument("--shm", help="make a socket, and a file in /dev/shm with this prefix")
    parser.add_argument("--ignore-sigterm", action="store_true")
    parser.add_argument("--say", default="", help="print this while starting")
    parser.add_argument("--wait-for", type=Path, help="don't listen until this file exists")
    parser.add_argument("--chatty", action="store_true", help="print progress while waiting")
    parser.add_argument("--crash-while", type=Path, help="if this file exists, print it and exit")
    parser.add_argument("--status", type=int, default=1, help="to exit with; negative for a signal")
    options, rest = parser.parse_known_args()
    options.model = rest[1] if rest[:1] == ["serve"] else None
    return options


async def main():
    options = parse_options()
    print(options.say, flush=True)
    if options.ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(FileNotFoundError):
        if options.crash_while:
            print(options.crash_while.read_text(), flush=True)
            end_process(options.status)
    engine = Engine(options)
    while options.wait_for and not options.wait_for.exists():
        if options.chatty:
            print(f"Loading shard {time.monotonic_ns()}", flush=True)
        await asyncio.sleep(0.02)
    runner = web.AppRunner(engine.application(), handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", options.port, backlog=4096).start()
    await (engine.watch_core() if engine.core else asyncio.Future())


if __name__ == "__main__":
    asyncio.run(main())
