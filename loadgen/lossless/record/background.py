"""The other traffic: requests of mixed lengths that keep arriving and finishing while the probes run."""

import asyncio
from collections.abc import Coroutine
from random import Random

from loadgen.core.records import ServerInfo
from loadgen.live.concurrency import together
from loadgen.live.http.dialect import new_salt
from loadgen.live.http.failure import RequestFailure
from loadgen.lossless.record.asking import Asker
from loadgen.lossless.record.prompts import Question, ask
from loadgen.lossless.record.script import RecordingScript, shrunk
from loadgen.lossless.recording import Part
from loadgen.workload.plain import filler

PREFIXES = 2
PREFIX_BLOCKS = 2  # leaves a block to hit even where speculation drops the last
PAUSE_AFTER_FAILURE_S = 0.2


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
