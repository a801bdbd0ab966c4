"""A server that speaks vLLM's API with one character a token, and plants the published faults at their rates.

Each prompt has one fork, where rival tokens would repeat a token, skip one, or lead elsewhere. How far they trail is
fixed by the prompt. Where it is a tie, batching noise decides; a fault takes a rival whatever the margin.
"""

import asyncio
import json
import re
import selectors
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from loadgen.core.observer import Observer
from loadgen.live.http.failure import http_failure
from loadgen.live.settings import Endpoint
from loadgen.lossless.record import Recorder
from loadgen.lossless.script import make_script
from loadgen.workload.plain import WORDS

END = "\x03"
BLOCK = 16
NAN_MESSAGE = "Out of range float values are not JSON compliant: nan"
WRONG_STATE_RATES = {"repeat": 29 / 385, "skip": 11 / 385, "other": 11 / 385}  # with the noise, 60 of 385 differ


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.body = status, json.dumps({"error": {"message": message}})


@dataclass
class PlantedServer:
    fault: str | None = None  # wrong_state, garbage, nan_logits, stale_counts, prompt_scores or nan_scores
    noise_seed: int = 0
    ties: float = 2 * 9 / 385  # two runs fall on different sides of half of them
    noise_nats: float = 0.25  # the largest swing at a tie
    tie_side: int = 0  # 1 or -1: every tie falls the same way
    model: str = "planted"
    date: int = 1  # a token that the chat template puts before each prompt
    speculating: bool = True
    caching: bool = True
    max_num_seqs: int = 256
    max_model_len: int = 32768
    max_logprobs: int = 20
    refused_fields: tuple = ()
    missing_routes: tuple = ()
    fails: object = None  # given a request's body, whether it gets HTTP 500
    step_s: float = 0.002

    def __post_init__(self):
        self.rng = Random(f"noise/{self.noise_seed}/{self.fault}")
        self.seats = asyncio.Semaphore(self.max_num_seqs)
        self.running = 0
        self.totals = Counter()
        self.cached = {}
        self.log = []  # each chat request, with how many others were running when it was answered

    async def handle(self, path, body):
        if path in self.missing_routes:
            raise Refusal(404, "Not Found")
        if path == "/metrics":
            return self._metrics()
        if refused := [name for name in self.refused_fields if name in body]:
            raise Refusal(400, f"Unknown field: {refused[0]}")
        if self.fails and body and self.fails(body):
            raise Refusal(500, "EngineCore encountered an issue.")
        card = {"id": self.model, "owned_by": "vllm", "max_model_len": self.max_model_len}
        routes = {
            "/v1/models": lambda: {"data": [card]},
            "/version": lambda: {"version": "0.32.0"},
            "/tokenize": lambda: {"tokens": list(body["prompt"].encode())},
            "/v1/completions": lambda: self._score(body["prompt"]),
        }
        return msgspec.json.encode(routes[path]() if path in routes else await self._chat(body)).decode()

    def _metrics(self):
        names = ["generation_tokens", "prefix_cache_hits"]
        names += ["spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"] * self.speculating
        lines = [f"vllm:{name}_total {self.totals[name]}" for name in names]
        return "\n".join([*lines, f"vllm:num_requests_running {self.running}", ""])

    def _score(self, token_ids):
        nll = (2 + Random(self.model).random() * 2) * self.rng.uniform(0.9985, 1.0015)
        if self.fault in ("prompt_scores", "nan_scores") and 448 <= len(token_ids) <= 512:
            if self.fault == "nan_scores":
                raise Refusal(400, NAN_MESSAGE)
            nll *= self.rng.uniform(6, 55)
        return {"choices": [{"prompt_logprobs": [None, *({str(token): {"logprob": -nll}} for token in token_ids[1:])]}]}

    async def _chat(self, body):
        if body.get("top_logprobs", 0) > self.max_logprobs:
            raise Refusal(400, f"Requested sample logprobs is greater than max allowed: {self.max_logprobs}")
        if "tools" in body and body.get("tool_choice") != "none":
            raise Refusal(400, '"auto" tool choice requires --enable-auto-tool-choice')
        prompt = "".join(message["content"] for message in body["messages"])
        if len(prompt) // 4 > self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        async with self.seats:
            self.running += 1
            await asyncio.sleep(self.step_s)
            running = self.running
            for _ in range(self.rng.randint(1, 3)):
                await asyncio.sleep(self.step_s)
            running = max(running, self.running)
            self.running -= 1
        self.log.append((body, running - 1))
        text, fork = ("x" + END, {}) if body.get("ignore_eos") else self._generate(prompt, body["max_tokens"], running)
        return self._completion(body, prompt, text[: body["max_tokens"]], fork)

    def _generate(self, prompt, max_tokens, running):
        """The reply, and the logprobs at its fork."""
        fixed = Random(f"{self.model}/{prompt}")
        right = _solve(prompt)
        text = right or " ".join(fixed.choices(WORDS, k=max_tokens // 12 + 1))
        text = (text if not right or fixed.random() < 0.93 else text[:-1] + "?") + END
        if self.fault in ("garbage", "nan_logits") and running >= 4 and self.rng.random() < 0.88:
            if self.fault == "nan_logits":
                raise Refusal(400, NAN_MESSAGE)
            return "!" * 9 + "".join(self.rng.choices("qzx\ufffd#", k=6)) + "ab " * max_tokens, {}
        forks = [at for at in range(1, len(text) - 1) if len(set(text[at - 1 : at + 2])) == 3]
        if not forks:
            return text, {}
        at = fixed.choice(forks)
        elsewhere = fixed.choice(["~" + text[at + 1 :], "~" * max_tokens if fixed.random() < 0.1 else "~" + END])
        paths = {"usual": text[at:], "repeat": text[at - 1 :], "skip": text[at + 1 :], "other": elsewhere}
        rival = fixed.choice(["repeat", "skip", "other"])
        # Of the published divergences, 19 in 48 swung by over 1 nat, and the largest by 22.2.
        margin = 0.0 if fixed.random() < self.ties else fixed.choice([0.3, fixed.uniform(1, 11)])
        if margin == 0:
            noise = self.rng.uniform(-0.5, 0.5) * self.noise_nats
            margin = self.tie_side * abs(noise) or noise
        if planted := self._planted_slip(running):
            rival, margin = planted, -abs(margin)
        if self.fault == "stale_counts" and right and self.rng.random() < 1 - 0.74 / 0.93:
            return "~" + text[1:], {}
        taken = "usual" if margin > 0 else rival
        logprobs = {path[0]: -0.7 - abs(margin) - 0.01 * (name != rival) for name, path in paths.items()}
        return text[:at] + paths[taken], {at: logprobs | {paths[taken][0]: -0.7}}

    def _planted_slip(self, running):
        if self.fault != "wrong_state" or running == 1:
            return None
        rates = [*WRONG_STATE_RATES.values(), 1 - sum(WRONG_STATE_RATES.values())]
        return self.rng.choices([*WRONG_STATE_RATES, None], rates)[0]

    def _completion(self, body, prompt, text, fork):
        key = body.get("cache_salt"), prompt[:200]
        cached = min(self.cached.get(key, 0), len(prompt)) // 4 // BLOCK * BLOCK * self.caching
        self.cached[key] = len(prompt)
        self.totals.update(generation_tokens=len(text), prefix_cache_hits=cached)
        self.totals.update(spec_decode_num_draft_tokens=len(text))
        self.totals.update(spec_decode_num_accepted_tokens=0 if text[0] == "!" else len(text) * 3 // 4)
        choice = {"message": {"content": text.removesuffix(END)}, "finish_reason": "stop" if END in text else "length"}
        if body.get("return_token_ids"):
            choice["token_ids"] = list(map(ord, text))
        if body.get("logprobs"):
            tops = [fork.get(at) or {char: -0.01, "^": -9.0} for at, char in enumerate(text)]
            choice["logprobs"] = {"content": [_entry(body, char, top) for char, top in zip(text, tops, strict=True)]}
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": len(text)}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        prompt_ids = [self.date, len(prompt)] if body.get("return_token_ids") else None
        return {"choices": [choice], "usage": usage, "prompt_token_ids": prompt_ids}


def _entry(body, char, top):
    name = (lambda token: f"token_id:{ord(token)}") if body.get("return_tokens_as_token_ids") else str
    ranked = sorted(top.items(), key=lambda item: -item[1])[: body["top_logprobs"]]
    rivals = [{"token": name(token), "logprob": logprob} for token, logprob in ranked]
    return {"token": name(char), "logprob": top[char], "bytes": list(char.encode()), "top_logprobs": rivals}


def _solve(prompt):
    if len(prompt) > 400:
        return None
    if match := re.search(r"nothing else: (\S+)", prompt):
        return match[1]
    if match := re.search(r"What is (\d+) \+ (\d+)", prompt):
        return str(int(match[1]) + int(match[2]))
    if match := re.search(r"belongs to (\w+)", prompt):
        return re.search(rf"^{match[1]}: (\d+)", prompt, re.MULTILINE)[1]
    return None


class DirectClient:
    """In place of `Client`, so that many recordings can be made without HTTP."""

    endpoint = Endpoint("http://127.0.0.1:1")

    def __init__(self, server):
        self._server = server

    async def get(self, url):
        return await self.post(url, {})

    async def post(self, url, body):
        try:
            return await self._server.handle(urlsplit(url).path, body)
        except Refusal as refusal:
            raise http_failure(refusal.status, refusal.body) from None


class VirtualClock(selectors.DefaultSelector):
    """Time passes only when every task waits, so what a gauge is seen to hold never depends on the machine's speed."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []

    def new_loop(self):
        loop = asyncio.SelectorEventLoop(self)
        loop.time = lambda: self.now
        return loop


def record_directly(server, folder, limit, seed=0, prompts=None):
    with asyncio.Runner(loop_factory=VirtualClock().new_loop) as runner:
        return runner.run(Recorder(make_script(limit, seed, prompts), folder, Observer()).record(DirectClient(server)))


@contextmanager
def over_http(server):
    """Serve on a loopback port, and yield the URL."""

    async def respond(request):
        try:
            return web.Response(text=await server.handle(request.path, json.loads(await request.text() or "{}")))
        except Refusal as refusal:
            return web.Response(status=refusal.status, text=refusal.body)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", respond)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
