"""Sees one call through: an attempt after another, until the client has an answer or an error."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from dataclasses import dataclass, field

from dprouter.engine.box import REFUSALS
from dprouter.engine.endpoint import Endpoint
from dprouter.engine.postmortem import Report
from dprouter.engine.spec import ReplicaSpec
from dprouter.fleet.controller import Fleet
from dprouter.gateway import resume
from dprouter.gateway.accounts import settle
from dprouter.gateway.attempt import Attempt
from dprouter.gateway.call import Call
from dprouter.gateway.counting import count_answer, usage_event
from dprouter.gateway.errors import ApiError, Disconnected
from dprouter.gateway.http.response import Response
from dprouter.gateway.retries import Quarantine, RetryBudget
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
_MAX_PEERS_ASKED = 2  # after error replies
_MAX_DEATHS = 2
# Statuses that may be one replica's own trouble: a changed key or model, or overload.
_REFUSALS = (401, 403, 404, 429, 503)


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
        self._reports: list[Report] = []
        self._refusals: list[tuple[Endpoint, str]] = []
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
        attempt.on_answer = self._note_answer
        try:
            if trace.retries:  # the same body may have been quarantined while it waited
                self._services.quarantine.check(call.body.identity)
            if is_resumed:
                response = await self._resume(attempt, backend.target)
            else:
                response = await attempt.run(self._services.upstreams)
            if call.wants_usage and response is None and attempt.lost_its_usage:
                doubtful = [*self._failed_on, *[backend] * attempt.was_delivered]
                self._client.write(await usage_event(call, self._sent, doubtful))
            status = 200
            self._note_answer(backend.target)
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

    def _note_answer(self, endpoint: Endpoint) -> None:
        if endpoint.errors.in_a_row:
            endpoint.errors.forget()
        while self._refusals:
            refuser, error = self._refusals.pop()
            refuser.errors.confirm(error)

    async def _prepare_to_retry(
        self, attempt: Attempt, lease: Lease[Endpoint], error: ApiError
    ) -> None:
        """Raise the client's error if there should be no further attempt."""
        backend, endpoint = lease.backend, lease.backend.target
        self._failed_on.append(backend)
        self._demand = dataclasses.replace(self._demand, avoid=self._failed_on, is_isolated=False)
        is_reply = not (isinstance(error, Disconnected) or lease.generated)
        if (endpoint.box and is_reply) or not attempt.was_delivered:
            endpoint.postmortem.report()
            await asyncio.sleep(0.05)  # for the fleet to take the replica out
            if self._failed_on.count(backend) > _MAX_FRUITLESS_ATTEMPTS:
                raise error
            return

        was_at_work = not (attempt.came_after_trouble or (is_reply and error.status in _REFUSALS))
        report = self._report(lease, was_at_work)
        if is_reply:
            endpoint.errors.in_a_row += 1
            self._refusals.append((endpoint, f"{error.status} {error.message[:200]!r}"))
        if lease.generated:
            self._restrict_to_heirs(endpoint.spec, error)
        await self._stop_if_poison(report)
        if is_reply and not (report.engine_ended or self._may_ask_a_peer(backend)):
            if error.is_engine_fault:
                await report.decided()  # if it was the engine's last word, the retry is free
            if not report.engine_ended:
                raise error
        self._fruitless = 0 if lease.generated else self._fruitless + 1
        if self._fruitless >= _MAX_FRUITLESS_ATTEMPTS or self._call.trace.resumes >= _MAX_RESUMES:
            raise error

    def _report(self, lease: Lease[Endpoint], was_at_work: bool) -> Report:
        now = self._clock()
        report = Report(
            self._call.id,
            hash(self._call.body.identity),
            self._demand.prompt_tokens,
            was_at_work,
            in_prefill=lease.may_be_in_prefill(now),
            had_just_arrived=now < lease.settled_at,
            earlier=next((earlier for earlier in self._reports if earlier.counts), None),
        )
        self._reports.append(report)
        lease.backend.target.postmortem.report(report)
        return report

    async def _stop_if_poison(self, report: Report) -> None:
        """Most requests move on at once. One that may kill the next engine waits to hear."""
        quarantine, body = self._services.quarantine, self._call.body.identity
        is_known = report.was_at_work and quarantine.knows(body)
        is_likely = is_known or report.earlier or report.had_just_arrived or report.may_fill_memory
        if not (report.was_at_work and is_likely):
            return
        for each in self._reports:
            if each.counts:
                await each.decided()
        if report.is_poison and report.death:
            quarantine.add(body, report.death.cause)
            quarantine.check(body)
        if sum(each.counts for each in self._reports) + is_known >= _MAX_DEATHS:
            quarantine.doubt(body)
            quarantine.check(body)
            message = "Two engines died while they ran this request, perhaps by chance. Try again."
            raise ApiError(503, message, "engine_failed", retry_after=1)
        self._demand.is_isolated = report.needs_isolating

    def _may_ask_a_peer(self, refuser: Backend[Endpoint]) -> bool:
        """The budget is against overload, which one sick replica among healthy ones is not."""
        call = self._call
        self._error_replies += 1
        untried = [
            peer.target
            for peer in call.pool.backends
            if peer.ready and peer not in self._failed_on and call.accepts_endpoint(peer.target)
        ]
        if not untried or self._error_replies > _MAX_PEERS_ASKED:
            return False
        is_outlier = refuser.target.errors.in_a_row > 2 and not all(
            peer.errors.in_a_row for peer in untried
        )
        return is_outlier or self._services.retries.spend()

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
        is_engines_refusal = error.code is None and error.status in _REFUSALS
        return error.is_engine_fault or (is_engines_refusal and not endpoint.box)
    return error.code is None and str(error.fields["code"]) in REFUSALS
