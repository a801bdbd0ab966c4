"""A trace with text, sent as it was recorded. The model's replies are dropped, and no tool is ever run."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate
from random import Random

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from loadgen.core.shape import (
    Origin,
    Prompt,
    Segment,
    StepShape,
    StepSize,
    TaskShape,
    conversations,
    first_tokens,
    shared_tokens,
    tokens_in,
)
from loadgen.core.warnings import Caveat, Kind
from loadgen.workload.apis import CHAT, HISTORY_FIELDS
from loadgen.workload.apis.replies import without
from loadgen.workload.conversation import Conversation, Ending, Logged, Reply, ReplyLimit, Request, Subagent
from loadgen.workload.load import Load
from loadgen.workload.messages import Message
from loadgen.workload.plain import filler
from loadgen.workload.replay import ReplayWorkload
from loadgen.workload.traces.tasks.digests import SYSTEM_ROLES, DigestedCall
from loadgen.workload.traces.tasks.whole_log import Dialogue
from loadgen.workload.traces.trace import TextTrace

REPLY_ROOM = 2  # times the longest reply in the log, for a request that states no limit
SALT_CHARS = 16  # a logged salt is a secret, so only its hash is sent
COUNTING_SLACK = 0.95  # of the context: the server counts later text a little otherwise than the first prompt
SUMMARISE = "Summarise this conversation, so that the work can go on from the summary alone."


class Ruler:
    """A server tells only where each prompt ends. Places in between are interpolated, and once placed they stay."""

    def __init__(self) -> None:
        self._marks: dict[str, list[tuple[int, int]]] = defaultdict(lambda: [(0, 0)])  # a segment's: ours, the server's

    def measured(self, prompt: Prompt, tokens: int) -> Prompt:
        """The prompt, stretched to the `tokens` that the server counted in it."""
        scale = tokens / tokens_in(prompt)
        stretched = []
        for segment in prompt[:-1]:
            length = min(self._place(segment, scale), tokens)
            stretched.append(Segment(segment.id, length))
            tokens -= length
        self._mark(prompt[-1], tokens)
        return tuple(segment for segment in (*stretched, Segment(prompt[-1].id, tokens)) if segment.tokens)

    def length(self, prefix: Prompt) -> int:
        """The server's count for the start of a prompt that was measured."""
        return sum(self._place(segment, 1.0) for segment in prefix)

    def _place(self, segment: Segment, scale: float) -> int:
        marks = self._marks[segment.id]
        index = bisect_left(marks, (segment.tokens, 0))
        ours, theirs = marks[index - 1]
        if index < len(marks):
            scale = (marks[index][1] - theirs) / (marks[index][0] - ours)
        return self._mark(segment, theirs + round(scale * (segment.tokens - ours)))

    def _mark(self, segment: Segment, length: int) -> int:
        marks = self._marks[segment.id]
        index = bisect_left(marks, (segment.tokens, 0))
        if index == len(marks) or marks[index][0] != segment.tokens:
            marks.insert(index, (segment.tokens, length))
        return marks[index][1]


class TextWorkload(ReplayWorkload):
    may_block = False

    def __init__(self, trace: TextTrace, load: Load) -> None:
        shapes = [replace(shape, arrival_s=None) for shape, _ in trace.tasks]
        super().__init__(shapes, load, trace.warnings, trace.text, "log")
        self._dialogues = [dialogue for _, dialogue in trace.tasks]
        self._ruler = Ruler()
        self.kind = "natural" if load.natural else "trace"
        longest = max(step.output.tokens for shape in shapes for step in shape.all_steps)
        self._room = REPLY_ROOM * longest if load.natural else None
        apis = Counter(step.call.api or CHAT.name for dialogue in self._dialogues for step in dialogue.calls)
        [(self._api, _)] = apis.most_common(1)
        if len(apis) > 1:
            mixed = f"The log mixes APIs ({', '.join(f'{count:,} {api}' for api, count in apis.most_common())})"
            self.warnings.append(Caveat(Kind.MENDED_INPUT, f"{mixed}, and a run sends all its requests through one."))

    def fit(self, context: int | None, scale: float = 1.0) -> None:
        """A reply that is not forced needs room for its whole limit."""
        if context and self._room:
            limits = (call.max_tokens or self._room for dialogue in self._dialogues for call in dialogue.calls)
            context -= min(max(limits), context // 2)
        self.context = context and int(COUNTING_SLACK * context / max(1.0, scale))

    def converse(self, number: int, shape: TaskShape) -> Conversation:
        return TextConversation(self._dialogues[number], shape, self._ruler, self._room, self._api)


class TextConversation:
    def __init__(
        self, dialogue: Dialogue, shape: TaskShape, ruler: Ruler, room: int | None, api: str, number: int = 0
    ) -> None:
        """With `room` for them, replies are the model's own. Without it, they are forced to the recorded lengths."""
        self.family = shape.family
        self._dialogue = dialogue
        self._last_number = number  # its own, then that of the last sub-agent that it has started
        self._shape = shape
        self._ruler = ruler
        self._room = room
        self._api = api
        self._index = 0
        # A history in the log's own form and one that was translated may differ, so a conversation keeps to one.
        self._as_logged = all(step.own_prompt and step.call.api == api for step in dialogue.calls) and not any(
            step.role == "compaction" or (step.origin and step.origin.summary_step is not None) for step in shape.steps
        )

    def begin(self) -> Request:
        return self._request(shared=None)

    def advance(self, reply: Reply) -> Request | Ending:
        previous = self._shape.steps[self._index]
        if reply.prompt_tokens:
            self._ruler.measured(previous.prompt, reply.prompt_tokens)
        self._index += 1
        if self._index == len(self._shape.steps):
            return Ending()
        shared = shared_tokens(previous.prompt, self._shape.steps[self._index].prompt)
        if shared == previous.prompt_tokens:
            return self._request(shared=None)
        kept = first_tokens(previous.prompt, shared)
        return self._request(self._ruler.length(kept) if reply.prompt_tokens else shared)

    def bad_calls(self, reply: Reply) -> int:
        return 0

    def shape(self, measured: Sequence[StepSize]) -> TaskShape:
        return replace(self._shape, steps=tuple(map(self._measured_step, self._shape.steps, measured)))

    def _measured_step(self, step: StepShape, size: StepSize) -> StepShape:
        prompt = self._ruler.measured(step.prompt, size.prompt_tokens)
        # The next prompt held the log's reply, so it shares nothing with this model's.
        return replace(step, prompt=prompt, output=Segment(f"{step.output.id}:own", size.output_tokens), subagents=())

    def _request(self, shared: int | None) -> Request:
        step = self._shape.steps[self._index]
        origin = step.origin or Origin(self._index)
        call = self._dialogue.calls[origin.step]
        tools, messages = call.as_sent()
        if origin.summary_step is not None:
            messages = _summarised(messages, self._dialogue.calls[origin.summary_step], origin)
        if origin.tag:
            own = next((place for place, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), 0)
            messages[own] = _between(f"[{origin.tag}] ", messages[own], "")
        if step.role == "compaction":
            messages = _and_user_says(messages, SUMMARISE)
        room = None if step.role else self._room
        awaited = self._dialogue.awaited_by(origin.step + (step.role == "compaction"))
        return Request(
            messages=messages,
            tools=tools,
            logged=self._logged(call, origin.tag),
            forced_tokens=max(1, step.output.tokens) if room is None else None,
            limit=None if room is None else ReplyLimit(call.max_tokens or room, bool(call.max_tokens)),
            role=step.role,
            delay_s=step.delay_s,
            shared_tokens=shared,
            cache_salt=call.salt and sha256(call.salt.encode(errors="replace")).hexdigest()[:SALT_CHARS],
            subagents=list(map(self._start, awaited, step.subagents)),
        )

    def _logged(self, call: DigestedCall, tag: str) -> Logged:
        own: Message = call.own_prompt if call.own_prompt and call.call.api == self._api else {}
        if not self._as_logged:
            own = without(own, *HISTORY_FIELDS)
        elif tag:
            own = own | {name: _tagged(own[name], tag) for name in HISTORY_FIELDS if name in own}
        return Logged(self._api, msgspec.json.encode(own))

    def _start(self, dialogue: Dialogue, steps: tuple[StepShape, ...]) -> Subagent:
        number = self._last_number + 1
        self._last_number += sum(1 for _ in conversations(steps))
        shape = replace(self._shape, steps=steps)
        return Subagent(number, TextConversation(dialogue, shape, self._ruler, self._room, self._api, number))


def _tagged(history: Raw | list[Raw], tag: str) -> object:
    """A history in its own API's form, with the tag before the user's first words."""
    if isinstance(history, Raw):
        return f"[{tag}] {msgspec.json.decode(history)}"
    for place, item in enumerate(map(msgspec.json.decode, history)):
        if item.get("role") == "user":
            return [*history[:place], _between(f"[{tag}] ", item, ""), *history[place + 1 :]]
    return history


def _summarised(messages: list[Message], then: DigestedCall, origin: Origin) -> list[Message]:
    """The opening, a summary and the latest turns. The call before which it was made decides, so that it stays put."""
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"] + [len(messages)]
    scale = (then.prompt_tokens or then.counted_tokens) / then.counted_tokens
    starts = accumulate((sum(message.tokens) for message in then.messages), initial=then.tokens_before(0))
    dropped = min(sum(scale * start < origin.dropped_tokens for start in starts), len(then.messages))
    recent = next((place for place in replies if place >= dropped), len(messages))
    summary = filler(Random(origin.summary_step), origin.summary_tokens)
    return _and_user_says(messages[: replies[0]], summary) + messages[recent:]


def _and_user_says(messages: list[Message], text: str) -> list[Message]:
    """Some chat templates refuse two user messages in a row."""
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], _between("", messages[-1], f"\n\n{text}")]
    return [*messages, {"role": "user", "content": text}]


def _between(before: str, message: Message, after: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": before + content + after}
    kind = "input_text" if any(part.get("type") == "input_text" for part in content) else "text"
    first, last = ([{"type": kind, "text": text}] if text else [] for text in (before, after))
    return {**message, "content": [*first, *content, *last]}
