"""A scriptable imitation of vLLM, on a thread of its own: chat and completions, a prefix cache, and /metrics.

    with MockVllm(api_key="secret") as server:
        server.script = lambda body: Say(calls=[("lookup", "{}")]) if len(body["messages"]) == 2 else Say("42")
        summary = loadgen.run(server.url, warm_up=False)
        assert server.steps

A token is four characters of the request's JSON. The preflight's requests never reach `script` or `steps`.
"""

import asyncio
import inspect
import json
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from ssl import SSLContext

from aiohttp import web

from loadgen.core.vllm import counters
from loadgen.live.preflight.negotiation import PROBE_TOKENS
from loadgen.live.preflight.tool_calls import CALL_PROBE_TOKENS


@dataclass
class Say:
    """A reply. `tokens` is what its usage claims; by default, the forced length or one token a chunk."""

    text: str = "done"
    calls: Sequence[tuple[str, str]] = ()  # name and arguments
    reasoning: dict[str, str] = field(default_factory=dict)  # such as {"reasoning_content": "Hmm."}
    finish_reason: str | None = None
    tokens: int | None = None


@dataclass
class Raw:
    """A stream, piece by piece: bytes are written, a number is a pause in seconds, and None drops the connection."""

    pieces: Sequence[bytes | float | None]


def event(delta=None, finish_reason=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return f"data: {json.dumps({'choices': choices, **fields})}\n\n".encode()


DONE = b"data: [DONE]\n\n"


def refusal(status, message, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


async def for_ever():
    await asyncio.Event().wait()


@dataclass
class MockVllm:
    script: Callable = lambda body: Say()  # may be async; gives a Say, a Raw or an aiohttp response
    gate: Callable = lambda request, body: None  # sees every request first, and may answer it, as a gateway would
    models: Sequence[str] = ("mock",)
    owner: str = "vllm"
    root: str | None = None
    max_model_len: int = 32768
    block_size: int = 16
    api_key: str | None = None
    tls: SSLContext | None = None
    prefix_caching: bool = True
    cached_count: str = "always"  # or "on_hit", or "never"
    honours_salt: bool = True
    metrics: Callable[[], str] | bool = True  # a function gives the page in place of the mock's own

    def __post_init__(self):
        self.counters = Counter(dict.fromkeys(counters.ALWAYS_EXPORTED, 0))
        self.requests = []  # every HTTP request
        self.bodies = []  # of every completion, the preflight's too
        self.steps = []  # of those after the preflight
        self.running = self.peak_running = 0
        self._blocks = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def die(self):
        """For a script: refuse new connections and drop the open ones."""
        await self._site.stop()
        self._drop_connections()
        await for_ever()

    def metrics_page(self):
        config = (
            f'block_size="{self.block_size}",enable_prefix_caching="{self.prefix_caching}",engine="0",'
            f'kv_cache_size_tokens="{1000 * self.block_size}",num_gpu_blocks="1000"'
        )
        gauges = {"vllm:num_requests_running": self.running, "vllm:num_requests_waiting": 0}
        series = {**self.counters, **gauges, "vllm:kv_cache_usage_perc": 0.25}
        lines = [f'{name}{{engine="0",model_name="mock"}} {value}' for name, value in series.items()]
        return "\n".join([*lines, f"vllm:cache_config_info{{{config}}} 1.0\n"])

    async def _start(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.tls, backlog=4096)
        await self._site.start()
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _stop(self):
        self._drop_connections()
        await self._runner.cleanup()

    def _drop_connections(self):
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request):
        self.requests.append(request)
        body = await request.json() if request.can_read_body else {}
        if (answer := await _result(self.gate(request, body))) is not None:
            return answer
        given = request.headers.get("Authorization", "")
        if self.api_key and request.path.startswith("/v1") and given != f"Bearer {self.api_key}":
            return refusal(401, f"Incorrect API key provided: {given.removeprefix('Bearer ')}")
        match request.path:
            case "/v1/models":
                facts = {"owned_by": self.owner, "root": self.root, "max_model_len": self.max_model_len}
                return web.json_response({"data": [{"id": name, **facts} for name in self.models]})
            case "/version":
                return web.json_response({"version": "0.32.0"})
            case "/metrics" if self.metrics:
                return web.Response(text=self.metrics_page() if self.metrics is True else self.metrics())
            case "/v1/chat/completions" | "/v1/completions":
                self.running += 1
                self.peak_running = max(self.peak_running, self.running)
                try:
                    return await self._complete(request, body)
                finally:
                    self.running -= 1
        return refusal(404, "Not Found")

    async def _complete(self, request, body):
        self.bodies.append(body)
        is_step = body.get("max_tokens") not in (PROBE_TOKENS, CALL_PROBE_TOKENS)
        self.steps += [body] * is_step
        prompt = tokens_of(body)
        if problem := self._fault(body, prompt):
            return refusal(*problem)
        answer = await _result(self.script(body)) if is_step else Say()
        if isinstance(answer, Say):
            answer = Raw(self._events(answer, body, prompt))
        if not isinstance(answer, Raw):
            return answer
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in answer.pieces:
            if piece is None:
                request.transport.close()
            else:
                await (response.write(piece) if isinstance(piece, bytes) else asyncio.sleep(piece))
        return response

    def _fault(self, body, prompt):
        if body["model"] not in self.models:
            return 404, f"The model `{body['model']}` does not exist."
        if len(prompt) >= self.max_model_len:
            return 400, f"This model's maximum context length is {self.max_model_len} tokens."
        try:
            for call in (call for message in body.get("messages", ()) for call in message.get("tool_calls") or ()):
                json.loads(call["function"]["arguments"])
        except ValueError as error:
            return 400, str(error)
        return None

    def _events(self, say, body, prompt):
        deltas = [{key: text} for key, text in say.reasoning.items()]
        for index, (name, arguments) in enumerate(say.calls):
            call = {"index": index, "id": f"call-{index}", "function": {"name": name, "arguments": arguments}}
            deltas.append({"tool_calls": [call]})
        deltas += [] if say.calls else [{"content": say.text}]
        forced = body["max_tokens"] if body.get("ignore_eos") else None
        finish_reason = say.finish_reason or ("length" if forced else "tool_calls" if say.calls else "stop")
        usage = self._count(prompt, body.get("cache_salt"), say.tokens or forced or len(deltas))
        events = [event({"role": "assistant"}), *map(event, deltas), event({}, finish_reason)]
        return [*events, *([event(usage=usage)] if "stream_options" in body else []), DONE]

    def _count(self, prompt, salt, output_tokens):
        key, cached = salt if self.honours_salt else None, 0
        for end in range(self.block_size, len(prompt) * self.prefix_caching, self.block_size):
            key = hash((key, *prompt[end - self.block_size : end]))
            cached += self.block_size * (key in self._blocks)
            self._blocks.add(key)
        self.counters.update(
            {
                counters.REQUESTS: 1,
                counters.PROMPT_TOKENS: len(prompt),
                counters.OUTPUT_TOKENS: output_tokens,
                counters.CACHE_QUERIES: len(prompt),
                counters.CACHE_HITS: cached,
            }
        )
        reported = self.cached_count == "always" or (self.cached_count == "on_hit" and cached)
        details = {"cached_tokens": cached} if reported else None
        return {"prompt_tokens": len(prompt), "completion_tokens": output_tokens, "prompt_tokens_details": details}


def tokens_of(body):
    if "prompt" in body:
        return body["prompt"]
    text = "".join(map(json.dumps, [*body.get("tools", ()), *body["messages"]]))
    return [text[start : start + 4] for start in range(0, len(text), 4)]


async def _result(value):
    return await value if inspect.isawaitable(value) and not isinstance(value, web.StreamResponse) else value
