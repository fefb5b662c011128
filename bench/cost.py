"""What a gateway costs: dprouter, its peers and a direct connection, in alternating rounds.

python -m bench.cost [--rounds 3] [--work tokens merged 1kb 64kb first]
"""

import argparse
import asyncio
import contextlib
import resource
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from bench import peers, results
from bench.clients import Client, chat_request, open_streams, send_requests
from bench.engine_server import MODEL, engines

REPLICAS = 4
ROUTERS = ["direct", "dprouter", "nginx", "vllm-router", "smg"]
ROUTERS += ["vllm-router:round_robin", "smg:round_robin"]


def cpu_seconds(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


async def watch_streams(clients, pids, seconds):
    """Return CPU microseconds for each token, and tokens a second."""
    tokens, cpu, began = sum(c.events for c in clients), cpu_seconds(pids), time.monotonic()
    await asyncio.sleep(seconds)
    tokens, cpu = sum(c.events for c in clients) - tokens, cpu_seconds(pids) - cpu
    if any(client.done.done() for client in clients):
        raise RuntimeError("a stream ended early")
    return cpu / tokens * 1e6, tokens / (time.monotonic() - began)


async def per_token(urls, pids, streams):
    clients = await open_streams(urls, streams)
    await asyncio.sleep(0.5)
    micros, _ = await watch_streams(clients, pids, 3)
    for client in clients:
        client.transport.close()
    return micros


async def per_request(urls, pids, prompt_bytes, count):
    await send_requests(urls, iter(range(-100, 0)), prompt_bytes)
    cpu = cpu_seconds(pids)
    await send_requests(urls, iter(range(count)), prompt_bytes)
    return (cpu_seconds(pids) - cpu) / count * 1e6


async def first_token(urls, pids):
    client, times = await Client.connect(urls[0]), []
    for number in range(100):
        await asyncio.sleep(0.005)
        began = time.perf_counter()
        client.send(chat_request(number, 1000, 1, stream=True))
        await client.first
        times.append((time.perf_counter() - began) * 1e6)
        await client.done
    client.transport.close()
    return statistics.median(times)


# The heading, the engines' tokens a second, and the measurement.
WORK = {
    "tokens": ("CPU/token, 128 streams", 50, lambda *at: per_token(*at, 128)),
    "merged": ("CPU/token, 512 streams", 50, lambda *at: per_token(*at, 512)),
    "1kb": ("CPU/request, 1 KB", 0, lambda *at: per_request(*at, 1000, 3000)),
    "64kb": ("CPU/request, 64 KB", 0, lambda *at: per_request(*at, 64_000, 600)),
    "first": ("First token", 0, first_token),
}


@contextlib.contextmanager
def in_front(router, urls):
    """Give the URLs to call, and the processes whose CPU counts."""
    name, _, policy = router.partition(":")
    if name == "direct":
        yield urls, []
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        peers.router(name, urls, MODEL, Path(folder, name), policy=policy or None) as running,
    ):
        yield [running.url], running.pids


def allow_many_sockets():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def spread(values):
    return f"{statistics.median(values):,.1f} ({min(values):,.0f}-{max(values):,.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    options = parser.parse_args()
    for router in set(options.routers) - {"direct"}:
        if reason := peers.why_not(router.partition(":")[0]):
            parser.error(reason)
    allow_many_sockets()

    measured = {router: {work: [] for work in options.work} for router in options.routers}
    for pace in {WORK[work][1] for work in options.work}:
        with engines(REPLICAS, pace=pace) as urls:
            for router in options.routers * options.rounds:
                with in_front(router, urls) as at:
                    for work in options.work:
                        if WORK[work][1] == pace and (router != "direct" or work == "first"):
                            measured[router][work].append(uvloop.run(WORK[work][2](*at)))
    rows = {
        router: {WORK[work][0]: spread(values) if values else "" for work, values in row.items()}
        for router, row in measured.items()
    }
    print(results.table(rows, "Median µs (range)"))


if __name__ == "__main__":
    main()
