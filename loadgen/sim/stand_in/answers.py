"""What the stand-in says: the suite's reference solutions or filler, dealt out as the engine yields its tokens.

A solution is found from nothing but the conversation so far. Many tasks ask the same question of different worlds, so a
task is known by its tools' results as well.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, cycle, islice
from uuid import uuid4

from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.stand_in.prompts import GENERATED_TOKEN, said
from loadgen.workload.conversation import Reply
from loadgen.workload.messages import Message, ToolCall, assistant_message
from loadgen.workload.plain import WORDS
from loadgen.workload.suite.families import Suite
from loadgen.workload.tokens import estimate_tokens

TASKS_AHEAD = 64  # a run takes its tasks in order, and their requests arrive nearly so
MAX_TRIED = 256


class AnswerBook:
    """Solves tasks a little before a run reaches them, in a thread of its own, so that any number can be answered."""

    def __init__(self, suite: Suite, warn: Callable[[str], None]) -> None:
        self._suite = suite
        self._warn = warn
        self._system_prompts = {family.code.system_prompt for family in suite.families}
        self._thread = ThreadPoolExecutor(1)
        self._replies: dict[int, Message] = {}
        self._tasks: dict[int, list[int]] = defaultdict(list)  # those whose solution passes through a conversation
        self._solved = 0
        self._opened: Counter[str | None] = Counter()  # by cache salt, which tells runs apart
        self._has_warned = False

    async def prepare(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._solve_up_to, TASKS_AHEAD))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def reply(self, messages: Sequence[Message], salt: str | None) -> Message | None:
        """None for a conversation that belongs to no task."""
        if messages[0]["content"] not in self._system_prompts:
            return None
        if all(message["role"] != "assistant" for message in messages):
            self._opened[salt] += 1
            self._thread.submit(self._solve_up_to, self._opened[salt] + TASKS_AHEAD)
        keys = _keys(messages)
        reply = self._replies.get(keys[-1])
        reply = reply or await asyncio.wrap_future(self._thread.submit(self._search, messages, keys, salt))
        if reply is None and not self._has_warned:
            self._has_warned = True
            self._warn(
                "A task is not among this server's, and gets filler. "
                "Give serve the run's --tasks and --seed, and any --context."
            )
        return reply

    def _solve_up_to(self, count: int) -> None:
        for number in range(self._solved, count):
            messages = self._suite.task(number).reference_conversation()
            for key, following in zip(_keys(messages), messages[1:], strict=False):
                if following["role"] == "assistant":
                    self._replies.setdefault(key, following)
                    self._tasks[key].append(number)
            self._solved = number + 1

    def _search(self, messages: Sequence[Message], keys: list[int], salt: str | None) -> Message | None:
        """A task that looked like another may have been given that one's step. Go on with its own next step."""
        if known := self._replies.get(keys[-1]):
            return known
        candidates = next((self._tasks[key] for key in reversed(keys) if key in self._tasks), [])
        for number in sorted(candidates, key=lambda number: abs(number - self._opened[salt]))[:MAX_TRIED]:
            if self._gives_these_results(number, messages):
                taken = set(map(said, messages))
                steps = self._suite.task(number).reference_conversation()
                return next((step for step in steps if step["role"] == "assistant" and said(step) not in taken), None)
        return None

    def _gives_these_results(self, number: int, messages: Sequence[Message]) -> bool:
        task = self._suite.task(number)
        calls = [call["function"] for message in messages for call in message["tool_calls"]]
        results = [message["content"] for message in messages if message["role"] == "tool"]
        return [task.run_tool(call["name"], call["arguments"]) for call in calls] == results


def _keys(messages: Sequence[Message]) -> list[int]:
    """A key for the conversation up to each of its messages."""
    return list(accumulate(messages, lambda key, message: hash((key, said(message))), initial=0))[1:]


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
