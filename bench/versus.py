"""Replay a workload through dprouter and its peers, in front of modelled engines over HTTP."""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop

from bench import peers, plots, workloads
from bench.clients import allow_many_sockets
from bench.engine_model import HARDWARE
from bench.engine_server import MODEL, TOKEN, engines, prompt_for
from bench.results import Outcome, summarize, table
from tests.support.gateway import http

LATENCIES = ["mean first", "mean whole", "p99 first", "p99 whole"]
TOO_LATE = 0.02  # modelled seconds, for the mean step
PATIENCE = 1800  # modelled seconds, for one request
_CONTENT = json.dumps(TOKEN).encode()


class Failed(Exception):
    pass


@dataclass
class Tally:
    """One router's rounds."""

    outcomes: list = field(default_factory=list)
    failures: Counter = field(default_factory=Counter)
    busy: float = 0  # share of all cores, in the busiest round
    lateness: list = field(default_factory=list)  # of each step of each engine

    def conditions(self):
        return {
            "failed": self.failures.total(),
            "cores busy": f"{self.busy:.0%}",
            "mean step lateness": statistics.fmean(self.lateness),
            "p99 step lateness": sorted(self.lateness)[len(self.lateness) * 99 // 100],
        }


def run(spec, requests, tally, options):
    """Replay `requests` through one router, on fresh engines."""
    name, _, policy = spec.partition(":")
    bodies = [_body(request) for request in requests]
    kv_tokens, speedup = HARDWARE[options.hardware].kv_tokens, options.speedup
    with (
        tempfile.TemporaryDirectory() as scratch,
        engines(options.replicas, speedup, options.hardware) as urls,
        peers.router(
            name, urls, MODEL, Path(scratch, name), speedup, policy or None, kv_tokens
        ) as router,
    ):
        psutil.cpu_percent()
        uvloop.run(_replay(router.url, requests, bodies, speedup, tally))
        tally.busy = max(tally.busy, psutil.cpu_percent() / 100)
        for url in urls:
            tally.lateness += http.get(f"{url}/lateness").json() or [0.0]


def _body(request):
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": prompt_for(request)}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return msgspec.json.encode(body)


async def _replay(url, requests, bodies, speedup, tally):
    start = time.monotonic()

    def now():
        return (time.monotonic() - start) * speedup

    async def ask(request, body):
        try:
            tally.outcomes.append(await _ask(session, request, body, now))
        except (Failed, aiohttp.ClientError, TimeoutError) as error:
            tally.failures[str(error)[:120] or type(error).__name__] += 1

    session = aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=PATIENCE / speedup),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
    )
    async with session, asyncio.TaskGroup() as tasks:
        for request, body in zip(requests, bodies, strict=True):
            await asyncio.sleep((request.arrival - now()) / speedup)
            tasks.create_task(ask(request, body))


async def _ask(session, request, body, now):
    """Times count from when the request was due, so that a late client hides no delay."""
    async with session.post("/v1/chat/completions", data=body) as reply:
        if reply.status != 200:
            raise Failed(f"{reply.status}: {await reply.text()}")
        received = b""
        while _CONTENT not in received and (data := await reply.content.readany()):
            received += data
        first_token = now() - request.arrival
        received += await reply.content.read()
        whole = now() - request.arrival
    tokens = received.count(_CONTENT)
    events = [line for line in received[-2000:].splitlines() if line.startswith(b"data:")]
    if tokens != request.answer_tokens or b"cached_tokens" not in b"".join(events[-2:-1]):
        raise Failed("an answer was cut short, or came without its usage")
    usage = json.loads(events[-2].removeprefix(b"data:"))["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Outcome(first_token, whole, usage["prompt_tokens"], cached, tokens)


def report(tallies):
    """Print the tables, and return the first one's rows."""
    rows = {name: summarize(t.outcomes) for name, t in tallies.items() if len(t.outcomes) > 1}
    ours = [name for name in rows if name.startswith("dprouter")]
    if rows:
        print(table(rows, "Modelled seconds"), end="\n\n")
    if ours and (others := [row for name, row in rows.items() if name not in ours]):
        best = {column: min(row[column] for row in others) for column in LATENCIES}
        ratios = {name: {c: rows[name][c] / best[c] for c in LATENCIES} for name in ours}
        print(table(ratios, "Ratio to the best peer in each column"), end="\n\n")
    print(table({name: tally.conditions() for name, tally in tallies.items()}, "Conditions"))
    for name, tally in tallies.items():
        for reason, count in tally.failures.most_common(3):
            print(f"{name}: {count} left out of the figures: {reason}")
        if statistics.fmean(tally.lateness) > TOO_LATE:
            print(f"{name}: the engines fell behind; lower --speedup, or free the cores")
    return rows


def _positive(kind):
    def positive(text):
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    return positive


def _parser():
    variants = "; ".join(f"{name}: {', '.join(known)}" for name, known in peers.VARIANTS.items())
    parser = argparse.ArgumentParser(
        "python -m bench.versus",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, generated = parser.add_argument, ", ".join(workloads.GENERATED)
    add("trace", help=f"a Mooncake .jsonl, an Azure .csv, or one of: {generated}")
    add("--count", type=_positive(int), default=2000, help="requests to replay")
    add("--pace", type=_positive(float), default=2.5, help="times the trace's own rate")
    add("--speedup", type=_positive(float), default=2, help="modelled seconds in a real one")
    add("--replicas", type=_positive(int), default=8, help="modelled engines")
    add("--hardware", choices=HARDWARE, default="h100-8b", help="of each engine")
    add("--routers", nargs="+", default=peers.NAMES, help=f"NAME or NAME:POLICY ({variants})")
    add("--rounds", type=_positive(int), default=1, help="runs of each router, pooled")
    add("--out", type=Path, default="bench/out", help="folder for the plot")
    return parser


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    for spec in options.routers:
        if reason := peers.why_not(*spec.split(":", 1)):
            parser.error(reason)
    try:
        requests = workloads.load(options.trace, count=options.count, pace=options.pace)
    except (OSError, ValueError, LookupError) as error:
        parser.error(f"can't read {options.trace} as a trace: {error}")
    allow_many_sockets()

    tallies = {spec: Tally() for spec in options.routers}
    for spec in list(tallies) * options.rounds:
        print(f"{spec}: at least {requests[-1].arrival / options.speedup:.0f} s", file=sys.stderr)
        try:
            run(spec, requests, tallies[spec], options)
        except (AssertionError, RuntimeError) as error:  # how a router that didn't start reports
            sys.exit(f"{spec}: {error}")
    rows = report(tallies)
    if options.speedup > 1 and any(spec.startswith("smg") for spec in tallies):
        print("smg can't poll more than once a real second; it does its best at --speedup 1")
    if rows:
        fleet = f"{options.replicas} modelled {options.hardware} replicas"
        title = f"{Path(options.trace).stem} at {options.pace:g} times its pace, on {fleet}"
        plots.bars(rows, [*LATENCIES, "cached"], options.out / "versus.svg", title)
        print(f"\nPlot: {options.out / 'versus.svg'}")


if __name__ == "__main__":
    main()
