"""OpenAI's chat completions, and the plain completions to which token ids are sent."""

import re
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from loadgen.workload.apis.replies import (
    DONE,
    ChatCall,
    ChatMessage,
    Function,
    Json,
    ReplyReader,
    ReplyWriter,
    Usage,
    as_text,
    read_as,
)
from loadgen.workload.conversation import Reply
from loadgen.workload.messages import assistant_message


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: ChatMessage | None = None  # of a reply that is not streamed
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: object = None


class _CallParts(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []


class Reader(ReplyReader[_Chunk]):
    """Of several choices, it keeps the first."""

    event_type = _Chunk
    last_event = re.compile(rb"\[DONE\]\r?\n")

    def __init__(self) -> None:
        super().__init__()
        self._whole: ChatMessage | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_content: list[str] = []
        self._calls = defaultdict[int, _CallParts](_CallParts)

    def read_event(self, event: _Chunk) -> None:
        if event.error:
            self.error, self.done = event.error, True
        if event.usage:
            self.usage = event.usage
        for choice in event.choices or ():
            if choice.index:
                continue
            delta = choice.delta
            if text := delta.content if delta else choice.text:
                self._text.append(text)
            if choice.token_ids:
                self.token_ids += choice.token_ids
            if delta and (delta.tool_calls or delta.reasoning or delta.reasoning_content):
                self._read_calls_and_reasoning(delta)
                self.chunks += 1
            elif text or choice.token_ids:
                self.chunks += 1
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason

    def read_body(self, body: Json) -> None:
        whole = read_as(_Chunk, body)
        self.error, self.usage = whole.error, whole.usage or self.usage
        if first := next((choice for choice in whole.choices or () if choice.message), None):
            self._whole, self.finish_reason = first.message, first.finish_reason

    def message(self) -> ChatMessage | None:
        if not self.events:
            return self._whole
        return ChatMessage(
            "assistant",
            "".join(self._text),
            reasoning="".join(self._reasoning),
            reasoning_content="".join(self._reasoning_content),
            tool_calls=[
                ChatCall(Function(call.name, "".join(call.arguments)), call.id) for call in self._calls.values()
            ],
        )

    def _read_calls_and_reasoning(self, delta: _Delta) -> None:
        self._reasoning.append(delta.reasoning or "")
        self._reasoning_content.append(delta.reasoning_content or "")
        for part in delta.tool_calls or ():
            # Some gateways send no index: there an id opens the next call.
            call = self._calls[max(0, len(self._calls) - (not part.id)) if part.index is None else part.index]
            call.id = call.id or part.id or ""
            if part.function:
                call.name = call.name or part.function.name or ""
                call.arguments.append(as_text(part.function.arguments))


class CompletionWriter(ReplyWriter):
    closing = b"data: %b\n\n" % DONE
    _prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"

    def events(self, piece: Reply) -> Iterator[Json]:
        yield self._chunk(piece, [_choice(piece, self._delta(piece))])
        if piece.finish_reason and self._options.include_usage:
            yield self._chunk(piece, []) | _usage(piece)

    def whole(self, reply: Reply) -> Json:
        return self._head(self._whole_kind) | {"choices": [_choice(reply, self._content(reply))]} | _usage(reply)

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, piece: Reply) -> Json:
        return {"text": piece.text}

    def _chunk(self, piece: Reply, choices: list[Json]) -> Json:
        running_usage = self._options.include_usage and self._options.continuous_usage_stats
        return self._head(self._chunk_kind) | {"choices": choices} | (_usage(piece) if running_usage else {})

    def _head(self, kind: str) -> Json:
        return {"id": f"{self._prefix}-{self._id}", "object": kind, "created": self._created, "model": self._model}


class Writer(CompletionWriter):
    _prefix, _whole_kind, _chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _calls = 0
    _begun = False

    def events(self, piece: Reply) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            nothing = Reply(prompt_tokens=piece.prompt_tokens, output_tokens=0, cached_tokens=piece.cached_tokens)
            yield self._chunk(nothing, [_choice(nothing, {"delta": {"role": "assistant", "content": ""}})])
        yield from super().events(piece)

    def _content(self, reply: Reply) -> Json:
        return {
            "message": {"tool_calls": []} | assistant_message(reply.text, reply.calls) | {"content": reply.text or None}
        }

    def _delta(self, piece: Reply) -> Json:
        delta: Json = {"content": piece.text or None}
        for call in piece.calls:
            self._calls += bool(call.name)
            part: Json = {"index": self._calls - 1, "function": {"arguments": call.arguments}}
            if call.name:
                part |= {"id": call.id, "type": "function"}
                part["function"]["name"] = call.name
            delta.setdefault("tool_calls", []).append(part)
        return {"delta": delta}


def _choice(reply: Reply, content: Json) -> Json:
    ending = {"logprobs": None, "finish_reason": reply.finish_reason, "token_ids": reply.token_ids or None}
    return {"index": 0} | content | ending


def _usage(reply: Reply) -> Json:
    prompt, output = reply.prompt_tokens or 0, reply.output_tokens or 0
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": reply.cached_tokens}}}
