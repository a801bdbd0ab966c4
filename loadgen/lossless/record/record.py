"""Recording one server's behaviour part by part, alone and beside other traffic."""

import asyncio
from collections.abc import Coroutine, Iterator
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from random import Random
from uuid import uuid4

from loadgen.core.errors import Interrupted, ServerError
from loadgen.core.event_loop import run_to_end
from loadgen.core.observer import Observer
from loadgen.core.records import TOO_LONG, ServerInfo, TaskRecord
from loadgen.core.run_folder import check_unused, new_folder
from loadgen.core.vllm import counters
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.concurrency import accompanied, together
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import new_salt
from loadgen.live.http.discovery import discover
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import Endpoint
from loadgen.live.telemetry.metrics import CounterWindow
from loadgen.live.telemetry.monitor import scrape
from loadgen.lossless.record.asking import Asker
from loadgen.lossless.recording import (
    NAN,
    Failure,
    Part,
    RecordedReply,
    RecordingInfo,
    RecordingWriter,
    Score,
    read_recording,
)
from loadgen.lossless.results import LosslessRecording, overview
from loadgen.lossless.script import Chain, Question, RecordingScript, ask, make_script, scored_text, shrunk
from loadgen.workload.plain import filler

GAUGE_INTERVAL_S = 0.5
MOST_FAILURES_IN_A_ROW = 20
SHOWN_PROMPT_CHARS = 240

PREFIXES = 2
PREFIX_BLOCKS = 2  # leaves a block to hit even where speculation drops the last
PAUSE_AFTER_FAILURE_S = 0.2


def record_lossless(
    endpoint: Endpoint | str,
    out: Path | str | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    prompts: Path | str | None = None,
    observer: Observer | None = None,
) -> LosslessRecording:
    """Save a server's answers to a new folder, for `compare_lossless`.

    A server that cannot be asked raises `ServerError`; one that fails midway gives a recording whose status is
    `failed`. Ctrl-C raises `Interrupted`, which names the folder.
    """
    endpoint = Endpoint(endpoint) if isinstance(endpoint, str) else endpoint
    out = None if out is None else Path(out)
    check_unused(out)
    script = make_script(limit, seed, None if prompts is None else Path(prompts))
    recorder = Recorder(script, out, observer or Observer())

    async def connect_and_record() -> Path:
        async with Client(endpoint) as client:
            return await recorder.record(client)

    try:
        return overview(read_recording(run_to_end(connect_and_record())))
    except KeyboardInterrupt:
        raise Interrupted(recorder.folder) from None


class Recorder:
    def __init__(self, script: RecordingScript, out: Path | None, observer: Observer) -> None:
        self.folder: Path | None = None
        self._script = script
        self._out = out
        self._observer = observer
        self._failures_in_a_row = 0

    async def record(self, client: Client) -> Path:
        self._observer.stage("Checking the server")
        found = await discover(client)
        if found.stand_in:
            raise ServerError("This is loadgen's stand-in server, whose replies are not a model's. Record a real one.")
        self._client, self._asker = client, Asker(client, found)
        self._info = info = RecordingInfo(
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            id=uuid4().hex,
            server=found.server,
            seed=self._script.seed,
            limit=self._script.limit,
            digest=self._script.digest,
            parts=[part for part, _ in self._script.parts],
            warnings=found.warnings + await self._asker.negotiate(),
        )
        for warning in info.warnings:
            self._observer.warn(warning)
        self.folder = new_folder(self._out, "lossless")
        with RecordingWriter(self.folder, info) as self._writer:
            try:
                for part, chains in self._script.parts:
                    await self._record_part(part, chains)
                await self._record_scores()
                info.status = "finished"
            except asyncio.CancelledError:
                info.status = "interrupted"
                raise
            except ServerError as error:
                info.status, info.stop_reason = "failed", str(error)
        return self.folder

    async def _record_part(self, part: Part, chains: list[Chain]) -> None:
        self._observer.note(f"Recording {part.title}")
        self._observer.begin(part.probes, None)
        before = await scrape(self._client)
        work = self._probe(part, chains, watched=before is not None)
        await (Background(self._asker, self._script, self._info.server, part).around(work) if part.background else work)
        if before and (after := await scrape(self._client)):
            window = CounterWindow(before)
            window.add(after)
            part.draft_tokens, part.accepted_tokens, part.cache_hit_tokens = (
                None if (moved := window.moved_total(name)) is None else round(moved)
                for name in (counters.DRAFT_TOKENS, counters.ACCEPTED_TOKENS, counters.CACHE_HITS)
            )
            if after.total(counters.DRAFT_TOKENS) is None and after.total(counters.OUTPUT_TOKENS) is not None:
                part.draft_tokens = 0  # vLLM exports the draft counters only when it speculates
        self._writer.save_info()

    async def _probe(self, part: Part, chains: list[Chain], *, watched: bool) -> None:
        """A fresh salt keeps one part from being served out of another's cache."""
        queue, salt = zip(accumulate(map(len, chains), initial=0), chains, strict=False), new_salt()
        senders = together(self._send_chains(part, queue, salt) for _ in range(part.concurrency))
        await (accompanied(senders, self._watch_running(part)) if watched else senders)

    async def _send_chains(self, part: Part, queue: Iterator[tuple[int, Chain]], salt: str) -> None:
        for first, chain in queue:
            for step, probe in enumerate(chain):
                reply = RecordedReply(
                    part=part.name, probe=first + step, step=step, prompt=_shown(probe), answer=probe.answer
                )
                try:
                    await self._asker.answer(probe, salt, reply)
                except RequestFailure as failure:
                    reply.failure = Failure(failure.kind, failure.message)
                self._writer.add(reply)
                self._count(reply)

    def _count(self, reply: RecordedReply) -> None:
        failure = reply.failure
        self._observer.add(
            TaskRecord(task=reply.probe, arrival_s=0, end_s=0, outcome="errored" if failure else "completed")
        )
        if failure is None or failure.kind in (NAN, TOO_LONG, "http_4xx"):  # the server is alive
            self._failures_in_a_row = 0
            return
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise ServerError(f"{MOST_FAILURES_IN_A_ROW} requests in a row failed. The last: {failure.message}")

    async def _watch_running(self, part: Part) -> None:
        """Often at first, since a fast server ends a small part within one interval."""
        interval_s = GAUGE_INTERVAL_S / 128
        while True:
            await asyncio.sleep(interval_s)
            if (page := await scrape(self._client)) and page.running:
                part.most_running = max(part.most_running or 0, round(page.running))
            interval_s = min(2 * interval_s, GAUGE_INTERVAL_S)

    async def _record_scores(self) -> None:
        self._observer.stage("Scoring a fixed text")
        try:
            token_ids = await self._asker.tokenize(scored_text())
        except RequestFailure as failure:
            cause = f"Prompt scores were not recorded: they need /tokenize ({failure.message})."
            self._info.warnings.append(Caveat(Kind.UNKNOWN_FIGURE, cause))
            return
        room = min(len(token_ids) + 1, self._info.server.max_model_len or len(token_ids) + 1)
        for length in (length for length in self._script.score_lengths if length < room):
            try:
                self._writer.add(Score(length=length, nll=round(await self._asker.mean_nll(token_ids[:length]), 6)))
            except RequestFailure as failure:
                self._writer.add(Score(length=length, failure=Failure(failure.kind, failure.message)))


def _shown(probe: Question) -> str:
    text = str(probe.messages[-1].get("content"))
    return text if len(text) <= SHOWN_PROMPT_CHARS else f"…{text[-SHOWN_PROMPT_CHARS:]}"


class Background:
    def __init__(self, asker: Asker, script: RecordingScript, server: ServerInfo, part: Part) -> None:
        self._asker = asker
        self._part = part
        self._salt = new_salt()
        self._rng = Random(f"{script.seed}/background/{part.name}")
        room = (server.max_model_len or 8192) // 3
        self._longest_prompt = min(room, shrunk(400, script.limit, least=12))
        self._longest_reply = min(room, shrunk(160, script.limit, least=12))
        shared = PREFIX_BLOCKS * server.block_size if server.block_size else shrunk(2000, script.limit, least=200)
        self._prefixes = [filler(self._rng, min(room, shared)) for _ in range(PREFIXES)]
        self._under_way = asyncio.Event()
        self._stopping = False

    async def around(self, probing: Coroutine[None, None, None]) -> None:
        """Probe once the traffic has begun to turn over. It is then drained, so that the next part starts idle."""
        try:
            await together([self._lead(probing), *(self._keep_sending() for _ in range(self._part.background))])
        finally:
            probing.close()

    async def _lead(self, probing: Coroutine[None, None, None]) -> None:
        await self._under_way.wait()
        await probing
        self._stopping = True

    async def _keep_sending(self) -> None:
        while not self._stopping:
            try:
                await self._asker.occupy(self._next_request(), self._salt)
                self._part.background_finished += 1
            except RequestFailure:
                self._part.background_failed += 1
                await asyncio.sleep(PAUSE_AFTER_FAILURE_S)
            self._under_way.set()

    def _next_request(self) -> Question:
        prefix = self._rng.choice([*self._prefixes, "", ""])
        words = filler(self._rng, self._rng.randint(4, self._longest_prompt))
        return ask(f"{prefix} {words}".strip(), self._rng.randint(2, self._longest_reply))
