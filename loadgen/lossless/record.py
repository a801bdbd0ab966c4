"""Recording one server's greedy answers, in as much detail as it will give, alone and beside other traffic."""

import asyncio
import re
from collections.abc import Coroutine, Iterator
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Annotated, Any, TypeVar
from uuid import uuid4
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from loadgen.core.errors import Interrupted, ServerError
from loadgen.core.event_loop import accompanied, run_to_end, together
from loadgen.core.observer import Observer
from loadgen.core.records import TOO_LONG, ServerInfo, TaskRecord
from loadgen.core.run_folder import check_unused, new_folder
from loadgen.core.vllm import counters
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import new_salt
from loadgen.live.http.discovery import Discovery, discover, explain, require_listed_model
from loadgen.live.http.failure import BAD_STREAM, RATE_LIMITED, RequestFailure
from loadgen.live.settings import Endpoint
from loadgen.live.telemetry.metrics import CounterWindow
from loadgen.live.telemetry.monitor import scrape
from loadgen.lossless.recording import (
    NAN,
    Failure,
    Part,
    RecordedReply,
    RecordingInfo,
    RecordingWriter,
    Score,
    Token,
    read_recording,
)
from loadgen.lossless.results import LosslessRecording, overview
from loadgen.lossless.script import Chain, Question, RecordingScript, ask, make_script, scored_text, shrunk
from loadgen.workload.apis.replies import Usage
from loadgen.workload.plain import filler

T = TypeVar("T")

GAUGE_INTERVAL_S = 0.5
MOST_FAILURES_IN_A_ROW = 20
SHOWN_PROMPT_CHARS = 240

PREFIXES = 2
PREFIX_BLOCKS = 2  # leaves a block to hit even where speculation drops the last
PAUSE_AFTER_FAILURE_S = 0.2

TOP_LOGPROBS = (10, 5, 2)  # the first that --max-logprobs allows
TRIES_WHEN_RATE_LIMITED = 5

_EXTENSIONS: dict[str, Any] = {
    "cache_salt": None,
    "chat_template_kwargs": {"enable_thinking": False},
    "ignore_eos": False,
    "repetition_penalty": 1.0,  # a model's own default would choose tokens that its logprobs do not favour
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}
_NAN_MESSAGE = re.compile(r"\bnan\b|not JSON compliant", re.IGNORECASE)
_BARE_NAN = re.compile(r'"logprob":\s*NaN')
_TOKEN_ID = re.compile(r"token_id:(\d+)")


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


class Asker:
    """Each method raises `RequestFailure`."""

    def __init__(self, client: Client, found: Discovery) -> None:
        self._client = client
        self._found = found
        self._extensions = set(_EXTENSIONS)
        self._top_logprobs = list(TOP_LOGPROBS)

    async def negotiate(self) -> list[Caveat]:
        """Drop what the server refuses, and return what its replies lack. Raises `ServerError`."""
        while True:
            try:
                reply = RecordedReply(part="", probe=0, prompt="")
                await self.answer(ask("Say hello.", 4), new_salt(), reply)
                return list(_lacking(reply))
            except RequestFailure as failure:
                if failure.kind == NAN:
                    return []
                require_listed_model(failure, self._found)
                if failure.status not in (400, 422, 501) or not self._ask_for_less(failure.message):
                    raise explain(failure, self._client.endpoint) from failure

    async def answer(self, probe: Question, salt: str, reply: RecordedReply) -> None:
        """Fill in `reply`."""
        body = self._body(probe, salt)
        if self._top_logprobs:
            body |= {"logprobs": True, "top_logprobs": self._top_logprobs[0]}
        completion = await self._post(self._client.endpoint.api("chat/completions"), body, _Completion)
        (choice,), usage = completion.choices, (completion.usage or Usage()).counts()
        tokens, text = _tokens(choice), (choice.message and choice.message.content) or ""
        if choice.finish_reason in ("abort", "error") or not (tokens or text):
            raise RequestFailure(
                BAD_STREAM, f"The reply is empty or unfinished (finish_reason {choice.finish_reason})."
            )
        reply.text, reply.tokens, reply.finish_reason = text, tokens, choice.finish_reason
        reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.output_tokens or len(tokens) or None
        reply.cached_tokens = usage.cached_tokens
        if completion.prompt_token_ids:
            reply.prompt_checksum = crc32(msgspec.json.encode(completion.prompt_token_ids))

    async def occupy(self, probe: Question, salt: str) -> None:
        """Make the server generate all of `max_tokens`."""
        body = self._body(probe, salt, ignore_eos=True)
        await self._post(self._client.endpoint.api("chat/completions"), body, _Completion)

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self._found.model, "prompt": text}
        return (await self._post(self._client.endpoint.root("tokenize"), body, _Tokenized)).tokens

    async def mean_nll(self, token_ids: list[int]) -> float:
        body = {"model": self._found.model, "prompt": token_ids, "max_tokens": 1, "temperature": 0}
        url = self._client.endpoint.api("completions")
        (choice,) = (await self._post(url, body | {"prompt_logprobs": 1}, _Completion)).choices
        positions = zip(token_ids[1:], (choice.prompt_logprobs or [])[1:], strict=False)
        scored = [entry for token, entries in positions if (entry := (entries or {}).get(str(token)))]
        if len(scored) != len(token_ids) - 1:
            raise RequestFailure(BAD_STREAM, "The reply lacks prompt_logprobs.")
        return max(0.0, -fmean(map(_finite, scored)))

    def _body(self, probe: Question, salt: str, **extensions: object) -> dict[str, Any]:
        body = {"model": self._found.model, "messages": probe.messages, "max_tokens": probe.max_tokens}
        body["temperature"] = 0
        if probe.tools:
            body |= {"tools": probe.tools, "tool_choice": "none"}  # so that the server needs no tool parser
        wanted = _EXTENSIONS | {"cache_salt": salt} | extensions
        return body | {name: value for name, value in wanted.items() if name in self._extensions}

    def _ask_for_less(self, complaint: str) -> bool:
        if blamed := {name for name in self._extensions if name in complaint}:
            self._extensions -= blamed
        elif self._top_logprobs and ("logprob" in complaint.lower() or not self._extensions):
            self._top_logprobs.pop(0)
        elif self._extensions:
            self._extensions.clear()
        else:
            return False
        return True

    async def _post(self, url: str, body: dict[str, Any], kind: type[T], tries: int = TRIES_WHEN_RATE_LIMITED) -> T:
        try:
            return _decode(await self._client.post(url, body), kind)
        except RequestFailure as failure:
            if failure.status in (400, 500) and _NAN_MESSAGE.search(failure.message):
                raise RequestFailure(NAN, failure.message, failure.status) from failure
            if failure.kind != RATE_LIMITED or tries == 1:
                raise
            await asyncio.sleep(min(failure.retry_after_s or 1, 10))
        return await self._post(url, body, kind, tries - 1)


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


class _Logprob(Struct):
    logprob: float | None
    token: str = ""
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[_Logprob] | None" = None


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _Message(Struct):
    content: str | None = None


class _GreedyChoice(Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[str, _Logprob] | None] | None = None


class _Completion(Struct):
    choices: tuple[_GreedyChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class _Tokenized(Struct):
    tokens: list[int]


def _decode(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        if _BARE_NAN.search(text):
            raise RequestFailure(NAN, "A logprob is NaN.") from error
        raise RequestFailure(BAD_STREAM, f"The reply is not in OpenAI's format: {error}") from error


def _tokens(choice: _GreedyChoice) -> list[Token]:
    entries = (choice.logprobs and choice.logprobs.content) or []
    if not entries:
        return [Token(token_id, None) for token_id in choice.token_ids or ()]
    tokens = list(map(_token, entries))
    if choice.token_ids and len(choice.token_ids) == len(tokens):
        for token, token_id in zip(tokens, choice.token_ids, strict=True):
            token.id = token_id
    return tokens


def _token(entry: _Logprob) -> Token:
    """Asked for ids in place of text, vLLM still gives the chosen token's text as `bytes`."""
    name = _name(entry)
    top = [(_name(rival), _finite(rival)) for rival in entry.top_logprobs or () if rival.logprob is not None]
    if isinstance(name, str):
        return Token(None, name, _finite(entry), top)
    text = None if entry.bytes is None else bytes(entry.bytes).decode(errors="replace")
    return Token(name, text, _finite(entry), top)


def _name(entry: _Logprob) -> int | str:
    return int(match[1]) if (match := _TOKEN_ID.fullmatch(entry.token)) else entry.token


def _finite(entry: _Logprob) -> float:
    if entry.logprob is None:
        raise RequestFailure(NAN, "A logprob is null, which is how JSON spells NaN.")
    return round(entry.logprob, 4)


def _lacking(reply: RecordedReply) -> Iterator[Caveat]:
    if not any(token.top for token in reply.tokens):
        yield Caveat(
            Kind.UNKNOWN_FIGURE,
            "The server gives no top logprobs, so a near-tie cannot be told from a fault: any changed reply will "
            "leave a comparison inconclusive.",
            "Start vLLM with --max-logprobs 10 or more.",
        )
    elif reply.tokens[0].id is None:
        yield Caveat(Kind.UNKNOWN_FIGURE, "The server gives no token ids, so tokens are compared by their text.")
