"""vLLM's routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from loadgen.core.accuracy import Calibration
from loadgen.core.shape import Prompt, Segment, tokens_in
from loadgen.sim.engine.acceptance import RandomAcceptance
from loadgen.sim.engine.engine import Engine, SchedulerStuck
from loadgen.sim.simulation import Simulation
from loadgen.sim.stand_in import prompts
from loadgen.sim.stand_in.answers import AnswerBook, DealtReply, filler_message
from loadgen.sim.stand_in.metrics import Metrics
from loadgen.sim.stand_in.protocol import ApiError, Body, output_limit, plain_message, read_body, required
from loadgen.sim.stand_in.realtime import Generation, RealTimeEngine
from loadgen.sim.timing.cost import StepCost
from loadgen.workload.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api, responses
from loadgen.workload.apis.replies import ReplyWriter
from loadgen.workload.messages import Message
from loadgen.workload.suite.families import Suite

MAX_BODY_BYTES = 64 * 2**20
FILLER_TOKENS = 100


class StandIn:
    def __init__(
        self,
        simulation: Simulation,
        calibration: Calibration | None,
        suite: Suite,
        speed: float,
        warn: Callable[[str], None],
    ) -> None:
        self._calibration = calibration
        self._server = server = simulation.server
        self._speed = speed
        self._cost = StepCost(server, simulation.hardware.terms)
        rates = simulation.draft_rates.rates if simulation.draft_rates else ()
        seeds, origin = range(suite.seed, suite.seed + server.engines), time.perf_counter()
        engines = (Engine(server.engine, self._cost, RandomAcceptance(rates, seed)) for seed in seeds)
        self._clocks = [RealTimeEngine(engine, speed, origin) for engine in engines]
        self._clock = self._clocks[0]  # they all show the same time
        served_names = server.flags.values.get("served-model-name")
        self._names = served_names if served_names and isinstance(served_names, tuple) else (server.model.name,)
        self._metrics = Metrics(self._clocks, server, self._names[0])
        self._answers = AnswerBook(suite, warn)
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        app.cleanup_ctx.append(self._running)
        for api in (CHAT, MESSAGES, RESPONSES):
            app.router.add_post(f"/v1/{api.route}", partial(self._chat, api))
        app.router.add_post("/v1/messages/count_tokens", self._count_tokens)
        app.router.add_post("/v1/completions", self._completion)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics_page)
        app.router.add_get("/version", self._version)
        app.router.add_get("/health", _health)
        return app

    async def _running(self, _: web.Application) -> AsyncIterator[None]:
        await self._answers.prepare()
        engines = asyncio.gather(*(clock.run() for clock in self._clocks))
        yield
        engines.cancel()
        self._answers.close()
        with suppress(asyncio.CancelledError):
            await engines

    async def _chat(self, api: Api, http: web.Request) -> web.StreamResponse:
        received_s, body = self._clock.now(), await self._body(http, api)
        messages = list(map(plain_message, required(body.messages, "messages")))
        prompt = prompts.chat_prompt(messages, body.tools or ())
        limit = output_limit(body, tokens_in(prompt), self._server.engine.max_model_len)
        may_act = body.tools and body.tool_choice != "none" and not (body.ignore_eos or body.min_tokens)
        message = await self._answers.reply(messages, body.cache_salt) if may_act else None
        message = message or _filler(body, limit)
        return await self._answer(http, api, body, prompt, message, prompts.reply_segment(message), limit, received_s)

    async def _completion(self, http: web.Request) -> web.StreamResponse:
        received_s, body = self._clock.now(), await self._body(http)
        body.messages = None
        prompt = self._raw_prompt(body)
        limit = output_limit(body, tokens_in(prompt), self._server.engine.max_model_len)
        message = _filler(body, limit)
        output = Segment(prompts.GENERATED, prompts.reply_segment(message).tokens)
        return await self._answer(http, COMPLETIONS, body, prompt, message, output, limit, received_s)

    async def _answer(
        self,
        http: web.Request,
        api: Api,
        body: Body,
        prompt: Prompt,
        message: Message,
        output: Segment,
        limit: int,
        received_s: float,
    ) -> web.StreamResponse:
        writer = api.writer(body.model or self._names[0], body.stream_options)
        if isinstance(writer, responses.Writer) and not self._server.release.apis.responses_end_incomplete:
            writer.length_event = "completed"
        await self._clock.sleep_until(received_s + self._cost.frontend_s(tokens_in(prompt)))
        engine = min(range(len(self._clocks)), key=lambda number: self._clocks[number].requests)
        with self._clocks[engine].generate(prompts.salted(prompt, body.cache_salt), output, limit) as generation:
            reply = DealtReply(message, generation.request, output.tokens, bool(body.return_token_ids))
            progress = self._observed(engine, generation, received_s)
            if body.stream:
                return await _stream(http, writer, reply, progress)
            async for _ in progress:
                pass
            return _json(writer.whole(reply.piece(generation.request.output_tokens)))

    async def _observed(self, engine: int, generation: Generation, received_s: float) -> AsyncIterator[int]:
        queued_s, last_s = self._clock.now(), None
        try:
            async for tokens in generation:
                now_s = self._clock.now()
                self._metrics.observe_tokens(engine, now_s - (last_s or received_s), first=last_s is None)
                last_s = now_s
                if generation.request.prompt_tokens + tokens == generation.request.stop:
                    self._metrics.observe_request(engine, generation.request, received_s, queued_s)
                yield tokens
        except SchedulerStuck as error:
            raise ApiError(str(error), status=500) from error

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await self._body(http)
        messages = list(map(plain_message, body.messages or ()))
        prompt = prompts.chat_prompt(messages, body.tools or ()) if messages else self._raw_prompt(body)
        return _json({"count": tokens_in(prompt), "max_model_len": self._server.engine.max_model_len})

    async def _count_tokens(self, http: web.Request) -> web.Response:
        body = await self._body(http, MESSAGES)
        prompt = prompts.chat_prompt(list(map(plain_message, body.messages or ())), body.tools or ())
        return _json({"input_tokens": tokens_in(prompt)})

    async def _models(self, _: web.Request) -> web.Response:
        server = self._server
        about = {
            "speed": self._speed,
            "card": server.card.name,
            "args": server.info().args,
            "calibration": self._calibration,
        }
        entry = {
            "object": "model",
            "created": self._started,
            "owned_by": "loadgen-simulator",
            "root": server.model.name,
            "parent": None,
            "max_model_len": server.engine.max_model_len,
            "loadgen": about,
        }
        return _json({"object": "list", "data": [{"id": name, **entry} for name in self._names]})

    async def _version(self, _: web.Request) -> web.Response:
        return _json({"version": self._server.release.table.version})

    async def _metrics_page(self, _: web.Request) -> web.Response:
        return web.Response(body=self._metrics.page(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _body(self, http: web.Request, api: Api = CHAT) -> Body:
        body = read_body(await http.read(), api, self._server.release.apis)
        if body.model and body.model not in self._names:
            raise ApiError(f"The model `{body.model}` does not exist.", "model", 404)
        return body

    def _raw_prompt(self, body: Body) -> Prompt:
        if isinstance(body.prompt, str):
            return prompts.text_prompt(required(body.prompt, "prompt"))
        return prompts.token_prompt(required(body.prompt, "prompt"), self._server.engine.match_unit)


def _filler(body: Body, limit: int) -> Message:
    return filler_message(limit if body.ignore_eos else min(limit, max(body.min_tokens, FILLER_TOKENS - 1)))


async def _stream(
    http: web.Request, writer: ReplyWriter, reply: DealtReply, progress: AsyncIterator[int]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(http)
        await response.write(b"".join(map(writer.framed, writer.opening())))
        try:
            async for tokens in progress:
                await response.write(b"".join(map(writer.framed, writer.events(reply.piece(tokens)))))
        except ApiError as error:
            await response.write(writer.framed(writer.error(error.details)))
        await response.write_eof(writer.closing)
    return response


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")


async def _health(_: web.Request) -> web.Response:
    return web.Response()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    writer = MESSAGES.writer if "/messages" in request.path else CHAT.writer
    try:
        return await handler(request)
    except msgspec.ValidationError as error:
        return _json(writer.error(ApiError(f"The request cannot be read: {error}").details), 400)
    except ApiError as error:
        return _json(writer.error(error.details), error.status)
