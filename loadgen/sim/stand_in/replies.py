"""A reply as vLLM sends it: whole, or as stream events."""

import time
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any
from uuid import uuid4

from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.stand_in.prompts import GENERATED_TOKEN
from loadgen.sim.stand_in.protocol import Body, StreamOptions
from loadgen.workload.messages import Message, assistant_message
from loadgen.workload.plain import WORDS
from loadgen.workload.tokens import estimate_tokens

Json = dict[str, Any]


def filler_message(words: int) -> Message:
    return assistant_message(" ".join(islice(cycle(WORDS), words)))


class StreamedReply:
    """Deals out a finished message as the engine yields its tokens."""

    def __init__(self, body: Body, model: str, message: Message, request: EngineRequest, tokens: int) -> None:
        self._body = body
        self._request = request
        self._chat = body.messages is not None
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid4().hex[:16]}",
            "created": int(time.time()),
            "model": model,
        }
        self._calls = [call["function"] for call in message.get("tool_calls", ())]
        self._texts: list[str] = [message["content"], *(call["arguments"] for call in self._calls)]
        self._ends = _share_out(tokens, self._texts)
        self._sent = 0

    def whole(self) -> Json:
        tokens = self._request.output_tokens
        delta = self._delta(0, tokens)
        calls = [{key: value for key, value in call.items() if key != "index"} for call in delta.get("tool_calls", ())]
        message = {"role": "assistant", "content": delta["content"], "tool_calls": calls}
        choice = self._choice({"message": message} if self._chat else {"text": delta["content"] or ""}, 0, tokens)
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": [choice], "usage": self._usage(tokens)}

    def events(self, tokens: int) -> Iterator[Json]:
        """What is new, now that `tokens` have been generated."""
        start, self._sent = self._sent, tokens
        if self._chat and not start:
            yield self._event(self._choice({"delta": {"role": "assistant", "content": ""}}, 0, 0), 0)
        delta = self._delta(start, tokens)
        content = {"delta": delta} if self._chat else {"text": delta["content"] or ""}
        yield self._event(self._choice(content, start, tokens), tokens)
        if self._is_last(tokens) and self._options.include_usage:
            yield self._event(None, tokens) | {"usage": self._usage(tokens)}

    def _event(self, choice: Json | None, tokens: int) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        event = self._head | {"object": kind, "choices": [choice] if choice else []}
        running_usage = self._options.include_usage and self._options.continuous_usage_stats
        return event | {"usage": self._usage(tokens)} if running_usage else event

    def _choice(self, content: Json, start: int, end: int) -> Json:
        reason = self._request.finish_reason if self._is_last(end) else None
        return content | {
            "index": 0,
            "logprobs": None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
            "token_ids": [GENERATED_TOKEN] * (end - start) if self._body.return_token_ids and end else None,
        }

    def _delta(self, start: int, end: int) -> Json:
        """A call opens with its id and name, and its arguments follow in fragments."""
        delta: Json = {"content": None}
        for part, (text, first, last) in enumerate(zip(self._texts, [0, *self._ends], self._ends, strict=False)):
            if first == last or end <= first or last <= start:
                continue
            left, right = (-(-len(text) * max(0, at - first) // (last - first)) for at in (start, end))
            if not part:
                delta["content"] = text[left:right]
                continue
            call: Json = {"index": part - 1, "function": {"arguments": text[left:right]}}
            if start <= first:
                call |= {"id": f"chatcmpl-tool-{uuid4().hex[:16]}", "type": "function"}
                call["function"]["name"] = self._calls[part - 1]["name"]
            delta.setdefault("tool_calls", []).append(call)
        return delta

    def _is_last(self, tokens: int) -> bool:
        return self._request.prompt_tokens + tokens == self._request.stop

    def _usage(self, tokens: int) -> Json:
        prompt_tokens = self._request.prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": self._request.cached_tokens},
        }


def _share_out(tokens: int, texts: list[str]) -> list[int]:
    """The token at which each text ends. The calls share what their own text does not account for, their markup."""
    ends = [min(tokens, estimate_tokens(texts[0]))]
    sizes = [estimate_tokens(text) for text in texts[1:]]
    for size in sizes:
        ends.append(ends[-1] + size + (tokens - 1 - ends[0] - sum(sizes)) // len(sizes))
    return ends
