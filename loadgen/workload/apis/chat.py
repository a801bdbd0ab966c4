"""OpenAI's chat completions, and the plain completions to which token ids are sent."""

from collections import defaultdict

from msgspec import Struct

from loadgen.workload.apis.replies import ChatCall, ChatMessage, Function, Json, ReplyReader, Usage, as_text, read_as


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
                call.arguments.append(as_text(part.function.arguments or ""))
