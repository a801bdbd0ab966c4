"""Ending a run whose server has died, stalled, fails every request, or parses no tool calls."""

import asyncio
from collections.abc import Sequence
from time import perf_counter

from loadgen.analysis.run.unsolved import MOST_UNPARSED
from loadgen.core.errors import ServerError
from loadgen.core.event_loop import together
from loadgen.core.records import TOO_LONG, UNPARSED_CALL, Record, StepRecord, TaskRecord
from loadgen.live.agent import Target
from loadgen.live.fleet.replicas import naming
from loadgen.live.http.client import Client
from loadgen.live.http.failure import CONNECTION, CUT_STREAM, RATE_LIMITED, RequestFailure

CHECK_INTERVAL_S = 0.2
SILENCE_BEFORE_ASKING_S = 10.0
MIN_FAILURES_IN_A_ROW = 10
MIN_UNPARSED_CALLS = 10


class Watchdog:
    """A `RecordSink`, to see the failures."""

    def __init__(self, client: Client, agents: int) -> None:
        self._client = client
        self._failures_allowed = max(MIN_FAILURES_IN_A_ROW, 3 * agents)
        self._failures_in_a_row = 0
        # Where tasks arrive by the clock, few of the agents may be busy: so also count failures that did not overlap.
        self._failures_in_turn = 0
        self._turn_ended_s = 0.0
        self._last_error: str | None = None
        self._lost_a_connection = False

    def add(self, record: Record) -> None:
        if not isinstance(record, StepRecord) or record.error_kind in (TOO_LONG, RATE_LIMITED):
            return
        self._failures_in_a_row = self._failures_in_a_row + 1 if record.failed else 0
        if not record.failed:
            self._failures_in_turn = 0
        elif record.start_s >= self._turn_ended_s:
            self._failures_in_turn, self._turn_ended_s = self._failures_in_turn + 1, record.end_s
        self._last_error = record.error
        self._lost_a_connection |= record.error_kind in (CONNECTION, CUT_STREAM)

    async def watch(self) -> None:
        """Raises `ServerError`."""
        pulse, patience_s = self._client.pulse, self._client.endpoint.stall_timeout
        heard_at = asked_at = perf_counter()
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            now = perf_counter()
            if pulse.beat or not self._client.in_flight:
                pulse.beat, heard_at, asked_at = False, now, now
            if now - heard_at > patience_s:
                raise ServerError(
                    f"The server stalled: no output on any request for {patience_s:g} s. "
                    "If it is only slow, raise --stall-timeout."
                )
            if now - asked_at > SILENCE_BEFORE_ASKING_S:
                await self._require_an_answer()
                asked_at = perf_counter()
            await self.check_failures()

    async def check_failures(self) -> None:
        if self._lost_a_connection:
            self._lost_a_connection = False
            await self._require_an_answer()
        if self._failures_in_a_row >= self._failures_allowed or self._failures_in_turn >= MIN_FAILURES_IN_A_ROW:
            raise ServerError(f"{self._failures_in_a_row} requests in a row failed, the last with: {self._last_error}")

    async def _require_an_answer(self) -> None:
        """Any HTTP status will do: it shows that something is there."""
        try:
            await self._client.get(self._client.endpoint.api("models"))
        except RequestFailure as failure:
            if failure.status is None and not self._client.pulse.beat:
                raise ServerError(f"The server has died or stalled: {failure.message}") from failure


class Watchdogs:
    """One for each replica, so that those which work hide none that has died."""

    def __init__(self, servers: Sequence[Target], agents: int) -> None:
        self._each = [(client.endpoint, Watchdog(client, -(-agents // len(servers)))) for client, _ in servers]

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._each[record.replica or 0][1].add(record)

    async def watch(self) -> None:
        await together(naming(endpoint, len(self._each), dog.watch) for endpoint, dog in self._each)

    async def check_failures(self) -> None:
        await together(naming(endpoint, len(self._each), dog.check_failures) for endpoint, dog in self._each)


class ParserWatch:
    """A `RecordSink`. Tasks that end early are the first to end, so they are set against all that have begun."""

    def __init__(self) -> None:
        self._begun = self._unparsed = 0
        self._too_many = asyncio.Event()

    def add(self, record: Record) -> None:
        self._begun += isinstance(record, StepRecord) and not record.step
        self._unparsed += isinstance(record, TaskRecord) and record.reason == UNPARSED_CALL
        if self._unparsed >= max(MIN_UNPARSED_CALLS, MOST_UNPARSED * self._begun):
            self._too_many.set()

    async def watch(self) -> None:
        """Raises `ServerError`. The summary names the cure."""
        await self._too_many.wait()
        raise ServerError("It was stopped, since most tasks ended on a tool call that was not parsed.")
