"""Sees one call through: an attempt after another, until the client has an answer or an error."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from dataclasses import dataclass, field

from dprouter.fleet.box import REFUSALS
from dprouter.fleet.endpoint import Endpoint
from dprouter.fleet.fleet import Fleet
from dprouter.fleet.inquest import Suspect
from dprouter.fleet.plan import ReplicaSpec
from dprouter.gateway import resume
from dprouter.gateway.accounts import settle
from dprouter.gateway.attempt import Attempt
from dprouter.gateway.call import Call
from dprouter.gateway.counting import count_answer, usage_event
from dprouter.gateway.errors import ApiError, Disconnected
from dprouter.gateway.http.response import Response
from dprouter.gateway.restraint import Quarantine, RetryBudget
from dprouter.gateway.routes import Api
from dprouter.gateway.stored import Holder, StoredResponses
from dprouter.gateway.streams.downstream import ClientStream
from dprouter.gateway.streams.pacer import Pacer
from dprouter.gateway.streams.sent import Sent, TextBudget
from dprouter.gateway.streams.splice import Splice
from dprouter.gateway.waiting import WaitingRoom
from dprouter.routing.ledger import Backend, Lease
from dprouter.telemetry.meters import Meters
from dprouter.telemetry.trace import CLIENT_LEFT
from dprouter.upstream import Upstreams

_MAX_FRUITLESS_ATTEMPTS = 6  # in a row, among those that reached an engine
_MAX_RESUMES = 10
_MAX_ERROR_REPLIES = 3
_COST_OF_A_RESET = 0.1  # of the retry budget; many connections tend to break together


@dataclass
class Services:
    """What all exchanges share."""

    fleet: Fleet
    meters: Meters
    waiting: WaitingRoom
    upstreams: Upstreams = field(default_factory=Upstreams)
    pacer: Pacer = field(default_factory=Pacer)
    retries: RetryBudget = field(default_factory=RetryBudget)
    quarantine: Quarantine = field(default_factory=Quarantine)
    text_budget: TextBudget = field(default_factory=TextBudget)
    stored: StoredResponses = field(default_factory=StoredResponses)


class Exchange:
    def __init__(self, call: Call, client: ClientStream, services: Services) -> None:
        self._call = call
        self._client = client
        self._services = services
        self._clock = asyncio.get_running_loop().time
        self._demand = call.demand()
        self._sent = Sent(services.text_budget)
        self._failed_on: list[Backend[Endpoint]] = []
        self._fruitless = self._error_replies = 0
        self._was_at_a_crash = False
        self._carried = 0  # tokens of the answer that the last attempt was given as prompt

    async def run(self) -> Response | None:
        """Return the reply, or None once it has been streamed."""
        call, services, trace = self._call, self._services, self._call.trace
        booked = self._demand.tokens if call.route.runs_model else 0
        call.caller.allowance.admit(booked)
        services.retries.note_call()
        try:
            while True:
                services.quarantine.check(call.body.identity)
                asked = self._clock()
                lease = await services.waiting.acquire(call, self._demand, trace.began)
                trace.queue_seconds += lease.began - asked
                attempt = Attempt(call, lease, self._client, self._sent, services.pacer)
                try:
                    return await self._make(attempt, lease)
                except ApiError as error:
                    error.headers |= attempt.headers
                    if not _may_retry(error, lease.backend.target):
                        raise
                    await self._prepare_to_retry(attempt, lease, error)
        finally:
            self._sent.forget()
            call.caller.allowance.settle(booked, trace.prompt_tokens + trace.generated_tokens)

    async def _make(self, attempt: Attempt, lease: Lease[Endpoint]) -> Response | None:
        call, backend, trace = self._call, lease.backend, self._call.trace
        status, is_resumed = CLIENT_LEFT, not self._sent.is_empty
        trace.resumes += is_resumed
        trace.retries += bool(trace.replica) and not is_resumed
        trace.replica = backend.id
        if call.route.api is Api.RESPONSES:
            holder = Holder(call.model, backend.id, call.caller.tenant.name)
            attempt.on_response_id = lambda id: self._services.stored.remember(id, holder)
        try:
            if trace.retries:  # its twin may have been found guilty while it waited
                self._services.quarantine.check(call.body.identity)
            if is_resumed:
                response = await self._resume(attempt, backend.target)
            else:
                response = await attempt.run(self._services.upstreams)
            if call.wants_usage and response is None and attempt.lost_its_usage:
                doubtful = [*self._failed_on, *[backend] * attempt.was_delivered]
                self._client.write(await usage_event(call, self._sent, doubtful))
            status = 200
            return response
        except ApiError as error:
            status = error.status
            raise
        finally:
            settle(call, lease, attempt.usage, status, self._carried, self._services.meters)

    async def _resume(self, attempt: Attempt, endpoint: Endpoint) -> Response | None:
        call, said = self._call, self._sent.text()
        kept = resume.kept_text(call, said)
        tokens = await count_answer(call, kept, self._sent.text_events, endpoint)
        self._carried = tokens
        splice = Splice(self._sent.first, said, kept, tokens, call.stops)
        changes = resume.continuation(call, endpoint, kept, tokens)
        if changes is not None:
            return await attempt.run(self._services.upstreams, changes, splice)
        self._client.write(splice.ending("length"))
        return None

    async def _prepare_to_retry(
        self, attempt: Attempt, lease: Lease[Endpoint], error: ApiError
    ) -> None:
        """Raise the client's error if there should be no further attempt."""
        backend, inquest = lease.backend, lease.backend.target.inquest
        self._failed_on.append(backend)
        self._demand = dataclasses.replace(self._demand, avoid=self._failed_on)
        if lease.generated:
            inquest.report()
            if self._call.trace.resumes >= _MAX_RESUMES:
                raise error
            self._fruitless, self._demand.probation = 0, False
            self._restrict_to_heirs(backend.target.spec, error)
            return
        was_turned_away = backend.target.box and not isinstance(error, Disconnected)
        if was_turned_away or not attempt.was_delivered:
            inquest.report()
            await asyncio.sleep(0.05)  # for the fleet to take the replica out
            if self._failed_on.count(backend) > _MAX_FRUITLESS_ATTEMPTS:
                raise error
            return

        self._fruitless += 1
        is_suspect = self._sent.is_empty and not attempt.came_after_trouble
        await inquest.verdict(self._as_suspect(lease) if is_suspect else None)
        if inquest.failure is None:
            self._charge_retry(error)
        elif inquest.culprit == self._call.id:
            self._services.quarantine.add(self._call.body.identity, inquest.failure.cause)
            self._services.quarantine.check(self._call.body.identity)
        elif is_suspect and inquest.may_be_a_requests_doing and inquest.culprit is None:
            self._was_at_a_crash = True
            self._demand.probation = self._call.id in inquest.prime_suspects
        if self._fruitless >= _MAX_FRUITLESS_ATTEMPTS:
            raise error

    def _as_suspect(self, lease: Lease[Endpoint]) -> Suspect:
        now = self._clock()
        return Suspect(
            self._call.id,
            self._demand.prompt_tokens,
            in_prefill=lease.may_be_in_prefill(now),
            seen_before=self._was_at_a_crash,
            on_probation=lease.is_on_probation(),
        )

    def _charge_retry(self, error: ApiError) -> None:
        is_reset = isinstance(error, Disconnected)
        self._error_replies += not is_reset
        untried = any(b.ready and b not in self._failed_on for b in self._call.pool.backends)
        if not is_reset and (not untried or self._error_replies >= _MAX_ERROR_REPLIES):
            raise error
        if not self._services.retries.spend(_COST_OF_A_RESET if is_reset else 1):
            raise error

    def _restrict_to_heirs(self, began_on: ReplicaSpec, error: ApiError) -> None:
        """From now on, only a replica that can continue the answer will do."""
        call = self._call
        heirs = ("heirs", began_on.weights, call.route.path)
        call.restrict(heirs, functools.partial(resume.can_continue, call, began_on))
        obstacle = resume.obstacle_to_resuming(call, self._sent)
        code = "engine_failed"
        if not obstacle and not self._services.fleet.expects_to_serve(call.model, call.accepts):
            obstacle, code = resume.why_no_heir(call, began_on), "no_replica_ready"
        if obstacle:
            message = f"{error.message} The answer can't be resumed: {obstacle}."
            raise ApiError(502, message, code) from error
        self._demand.accepts, self._demand.restriction = call.accepts_endpoint, call.restriction


def _may_retry(error: ApiError, endpoint: Endpoint) -> bool:
    if endpoint.box is None or isinstance(error, Disconnected):
        return error.is_engine_fault
    return error.code is None and str(error.fields["code"]) in REFUSALS
