"""Runs the product's routing code against modelled engines, in virtual time."""

import heapq
import itertools
import random

from bench.engine_model import BLOCK, EngineModel, Sequence
from bench.results import Outcome
from dprouter.routing import room
from dprouter.routing.demand import Demand
from dprouter.routing.ledger import Backend, Capacity
from dprouter.routing.policies import POLICIES, least_requests
from dprouter.routing.pool import TICK, Pool
from dprouter.routing.prefix import ENDS, whole_blocks
from dprouter.routing.queue import Ticket

_BYTES_PER_TOKEN = 4
_ESTIMATE_ERROR = 0.08  # standard deviation
_SCRAPE_INTERVAL = 2.0
_PROGRESS_EVERY = 8  # tokens; telling the ledger of each one would only slow the simulation


def _cached_tokens(demand, backend):
    return demand.cached_tokens(backend.cache.match(demand.blocks))


def prefix_or_fewest(demand, backends, now):
    """Follow a prefix match over 30%, else fewest requests."""
    best = max(backends, key=lambda b: (_cached_tokens(demand, b), -len(b.leases)))
    if _cached_tokens(demand, best) > 0.3 * demand.prompt_tokens:
        return best
    return least_requests(demand, backends, now)


def lmetric(demand, backends, now):
    """(Queued + new prefill tokens) x batch size."""

    def score(backend):
        queued = sum(x.demand.prompt_tokens - x.cached_tokens for x in backend.prefilling)
        new = demand.prompt_tokens - _cached_tokens(demand, backend)
        return (queued + new) * (len(backend.leases) + 1)

    return min(backends, key=score)


RULES = POLICIES | {"prefix_or_fewest": prefix_or_fewest, "lmetric": lmetric}


def demand_of(request, answer_tokens, error=1.0):
    """What the gateway would make of the request. It can't know the answer's length."""
    ends = ENDS[1 : whole_blocks(request.prompt_tokens * _BYTES_PER_TOKEN) + 1]
    blocks = [hash((request.blocks[(end - 1) // _BYTES_PER_TOKEN // BLOCK], end)) for end in ends]
    return Demand(
        prompt_tokens=int(request.prompt_tokens * error) + 1,
        answer_tokens=answer_tokens,
        blocks=blocks,
        tokens_per_byte=error / _BYTES_PER_TOKEN,
    )


class Simulation:
    def __init__(self, rule, hardware, speeds, seed=0):
        self.pool = Pool(RULES[rule])
        capacity = Capacity(kv_tokens=hardware.kv_tokens)
        self.backends = [
            Backend(str(number), EngineModel(hardware, speed), capacity, joined=float("-inf"))
            for number, speed in enumerate(speeds)
        ]
        self.pool.backends = list(self.backends)
        self.now = 0.0
        self.outcomes = []
        self._random = random.Random(seed)
        self._events = []
        self._order = itertools.count()
        self._stepping = set()
        self._ticking = False

    def run(self, requests):
        for request in requests:
            self._at(request.arrival, self._arrive, request)
        self._at(0, self._scrape)
        while len(self.outcomes) < len(requests):
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if self.pool.queue.count and not self._ticking:
                self._ticking = True
                self._at(self.now + TICK, self._tick)
        return self.outcomes

    def _at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def _tick(self):
        self._ticking = False
        self.pool.dispatch(self.now)

    def _scrape(self):
        for backend in self.backends:
            running, waiting = len(backend.target.running), len(backend.target.waiting)
            room.note_load(backend, running=running, waiting=waiting, ours=backend.sequences)
        self._at(self.now + _SCRAPE_INTERVAL, self._scrape)

    def _arrive(self, request):
        error = self._random.lognormvariate(0, _ESTIMATE_ERROR)
        demand = demand_of(request, self.pool.answer_lengths.expect(0), error)
        if lease := self.pool.acquire(demand, self.now):
            self._send(request, lease)
        else:
            self.pool.enqueue(Ticket(demand, lambda lease: self._send(request, lease)), self.now)
            self.pool.dispatch(self.now)

    def _send(self, request, lease):
        engine, owner = lease.backend.target, [request, lease, None]
        engine.submit(
            Sequence(request.prompt_tokens, request.answer_tokens, request.whole_blocks, owner)
        )
        if id(engine) not in self._stepping:
            self._stepping.add(id(engine))
            self._at(self.now + engine.begin_step(), self._end_step, engine)

    def _end_step(self, engine):
        advanced = engine.end_step()
        # The engine has begun its next step before the gateway hears of this one's tokens.
        if engine.busy:
            self._at(self.now + engine.begin_step(), self._end_step, engine)
        else:
            self._stepping.remove(id(engine))
        for sequence in advanced:
            generated = sequence.generated
            if generated == 1:
                sequence.owner[2] = self.now
                sequence.owner[1].first_token(self.now)
                self.pool.dispatch(self.now)
            elif generated % _PROGRESS_EVERY == 0:
                sequence.owner[1].progress(_PROGRESS_EVERY, self.now)
            if generated == sequence.answer_tokens:
                self._finish(sequence)

    def _finish(self, sequence):
        request, lease, first_token = sequence.owner
        self.pool.release(lease, self.now, request.answer_tokens)
        times = first_token - request.arrival, self.now - request.arrival
        counts = request.prompt_tokens, sequence.cached_tokens, request.answer_tokens
        self.outcomes.append(Outcome(*times, *counts, lease.backend.id))
