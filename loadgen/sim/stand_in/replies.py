"""Dealing out a finished message as the engine yields its tokens."""

from itertools import cycle, islice
from uuid import uuid4

from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.stand_in.prompts import GENERATED_TOKEN
from loadgen.workload.conversation import Reply
from loadgen.workload.messages import Message, ToolCall, assistant_message
from loadgen.workload.plain import WORDS
from loadgen.workload.tokens import estimate_tokens


def filler_message(words: int) -> Message:
    return assistant_message(" ".join(islice(cycle(WORDS), words)))


class DealtReply:
    def __init__(self, message: Message, request: EngineRequest, tokens: int, with_token_ids: bool) -> None:
        self._request = request
        self._with_token_ids = with_token_ids
        self._calls = [call["function"] for call in message.get("tool_calls", ())]
        self._texts: list[str] = [message["content"], *(call["arguments"] for call in self._calls)]
        self._ends = _share_out(tokens, self._texts)
        self._sent = 0

    def piece(self, tokens: int) -> Reply:
        """What is new, now that `tokens` have been generated. A call opens with its id and name."""
        start, self._sent, request = self._sent, tokens, self._request
        piece = Reply(prompt_tokens=request.prompt_tokens, output_tokens=tokens, cached_tokens=request.cached_tokens)
        if self._with_token_ids:
            piece.token_ids = [GENERATED_TOKEN] * (tokens - start)
        if request.prompt_tokens + tokens == request.stop:
            reason = request.finish_reason
            piece.finish_reason = "tool_calls" if reason == "stop" and self._calls else reason
        for part, (text, first, last) in enumerate(zip(self._texts, [0, *self._ends], self._ends, strict=False)):
            if first == last or tokens <= first or last <= start:
                continue
            left, right = (-(-len(text) * max(0, at - first) // (last - first)) for at in (start, tokens))
            if not part:
                piece.text = text[left:right]
            elif start <= first:
                name = self._calls[part - 1]["name"]
                piece.calls.append(ToolCall(f"chatcmpl-tool-{uuid4().hex[:16]}", name, text[left:right]))
            else:
                piece.calls.append(ToolCall("", "", text[left:right]))
        return piece


def _share_out(tokens: int, texts: list[str]) -> list[int]:
    """The token at which each text ends. The calls share what their own text does not account for, their markup."""
    ends = [min(tokens, estimate_tokens(texts[0]))]
    sizes = [estimate_tokens(text) for text in texts[1:]]
    for size in sizes:
        ends.append(ends[-1] + size + (tokens - 1 - ends[0] - sum(sizes)) // len(sizes))
    return ends
