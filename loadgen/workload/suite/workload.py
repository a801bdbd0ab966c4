"""The task suite as a workload: graded, or scripted from each task's reference solution."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count

import msgspec
from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.records import UNPARSED_CALL, Transcript
from loadgen.core.shape import StepSize, TaskShape, growing_task
from loadgen.core.vllm.tool_parsers import SWALLOWED, written_call
from loadgen.workload.conversation import Conversation, Ending, Reply, Request, Script, ShapeOf, TextSample, TextStep
from loadgen.workload.load import Load
from loadgen.workload.messages import Message, ToolCall, assistant_message, call_id, tool_message
from loadgen.workload.suite.families import GROWING, Suite, SuiteTask
from loadgen.workload.suite.final_answer import announces_a_call, without_reasoning
from loadgen.workload.tokens import REPLY_HEADER_TOKENS, estimate_tokens, token_counter

KEPT = 2  # failed conversations, of each family and cause
CONTEXT_MARGIN = 1.3  # for a tokenizer that counts more than we do, and a model that reads more than the reference
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey
Keep = Callable[[str, Sequence[Message]], Transcript | None]  # given the cause of a failure, and the conversation

LEAST_CALL_TOKENS = 8
CUT_SHORT = "Error: this call was cut short by the output limit, so it did not run. Send a shorter one."


class SuiteWorkload:
    may_block = True
    warnings = ()

    def __init__(self, load: Load) -> None:
        self._load = load
        self._suite = Suite(load.tasks, load.seed, load.context)
        self._counter = token_counter(load.tokenizer)
        self._estimated_prefixes = {
            family.name: self._counter.tools(family.toolbox.schemas)
            + self._counter.message({"content": family.code.system_prompt})
            for family in self._suite.families
        }
        self._shapes: dict[int, TaskShape] = {}  # writing a long task's text takes longer than simulating it
        self._measured_prefixes: dict[str, int] = {}
        self._failures: dict[tuple[str, str], Iterator[int]] = {}  # a counter that the tools' threads can share
        self.kind = "scripted" if load.scripted else "graded"
        self.count = load.task_count(default=self._suite.size)

    def arrival_s(self, number: int) -> float | None:
        return self._load.arrival_s(number)

    def open(self, number: int) -> Conversation:
        task = self._suite.task(number)
        shape_of = partial(self._measured_shape, number, task)
        if self._load.scripted:
            return Script(self._script(task), shape_of, task.family.name)
        return GradedConversation(task, self._load, shape_of, partial(self._transcript, number, task))

    def shape(self, number: int) -> TaskShape:
        if number not in self._shapes:
            self._shapes[number] = self._estimated_shape(number)
        return self._shapes[number]

    def _estimated_shape(self, number: int) -> TaskShape:
        task = self._suite.task(number)
        prefix_tokens = self._estimated_prefixes[task.family.name]
        sizes, length, counted = [], prefix_tokens + REPLY_HEADER_TOKENS, 1
        for request in self._script(task):
            length += sum(map(self._counter.message, request.messages[counted:]))
            counted = len(request.messages)
            sizes.append(StepSize(length, request.forced_tokens or 0, request.delay_s))
        return self._sized(number, task.family.name, prefix_tokens, sizes)

    def text_sample(self) -> TextSample:
        """The reference solutions stand in for a model's replies."""
        conversations = []
        for task in map(self._suite.task, range(self._suite.size)):
            messages = task.reference_conversation()
            parts = [json.dumps(part).encode() for part in (task.family.toolbox.schemas, *messages)]
            replies = (place for place, message in enumerate(messages, 1) if message["role"] == "assistant")
            conversations.append([TextStep(parts[:place], parts[place]) for place in replies])
        return TextSample(conversations, self._counter.split, is_scripted=True)

    def require_context(self, max_model_len: int | None) -> None:
        if (context := self._load.context) and max_model_len and max_model_len < context:
            raise InputError(
                f"--context asks for tasks of {context:,} tokens, and the server's context holds {max_model_len:,}. "
                f"Lower --context, or raise vLLM's --max-model-len to about {round(context * CONTEXT_MARGIN, -3):,.0f}."
            )

    def _transcript(self, number: int, task: SuiteTask, cause: str, messages: Sequence[Message]) -> Transcript | None:
        """A user's own family may hold private text, so none of it is kept."""
        family = task.family.name
        if not task.family.is_built_in or (nth := next(self._failures.setdefault((family, cause), count(1)))) > KEPT:
            return None
        right = self._suite.task(number).reference_conversation()[-1]["content"]
        title = f"Task {number} of {family} failed: {cause}"
        parts = [title, *map(_readable, messages), f"=== a right reply\n{right}\n"]
        return Transcript(f"{family}-{cause}-{nth}", _CONTROL.sub("\ufffd", "\n\n".join(parts)))

    def _script(self, task: SuiteTask) -> list[Request]:
        """Reply lengths come from our own estimate, not the server's tokenizer, so that every server gets the same."""
        messages = task.reference_conversation()
        return [
            Request(
                messages=messages[:index],
                tools=task.family.toolbox.schemas,
                forced_tokens=self._counter.reply(message),
                delay_s=self._load.tool_delay if index > len(task.opening) else 0.0,
            )
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        ]

    def _measured_shape(self, number: int, task: SuiteTask, measured: Sequence[StepSize]) -> TaskShape:
        """No server says where the shared prefix ends: it is the first prompt less our estimate of the question."""
        family = task.family.name
        if self._load.context and family == GROWING:  # the error in so long a question would outweigh the prefix
            return self._sized(number, family, self._estimated_prefixes[family], measured)
        question_tokens = self._counter.message(task.opening[-1]) + REPLY_HEADER_TOKENS
        prefix_tokens = self._measured_prefixes.setdefault(family, max(0, measured[0].prompt_tokens - question_tokens))
        return self._sized(number, family, prefix_tokens, measured)

    def _sized(self, number: int, family: str, prefix_tokens: int, sizes: Sequence[StepSize]) -> TaskShape:
        arrival_s = self.arrival_s(number)
        return growing_task(number, family, prefix_tokens, sizes, scripted=self._load.scripted, arrival_s=arrival_s)


def _readable(message: Message) -> str:
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    calls = (f"-> {call['function']['name']} {call['function']['arguments']}" for call in message.get("tool_calls", ()))
    lines = [f"=== {message['role']}", reasoning and f"(reasoning: {reasoning})", message["content"], *calls]
    return "\n".join(filter(None, lines))


class GradedConversation:
    """The history only ever grows, so that each prompt extends the last and can be served from the cache."""

    def __init__(self, task: SuiteTask, load: Load, shape_of: ShapeOf, keep: Keep) -> None:
        self.family = task.family.name
        self._task = task
        self._load = load
        self._shape_of = shape_of
        self._keep = keep
        self._messages = list(task.opening)
        self._steps = 0

    def begin(self) -> Request:
        return self._request(delay_s=0.0)

    def advance(self, reply: Reply) -> Request | Ending:
        self._steps += 1
        if not reply.calls:
            return self._graded(reply)
        if self._steps >= self._load.max_steps:
            return self._failed(reply, "step_limit")
        results = [
            CUT_SHORT if _cut_short(call, reply) else self._task.run_tool(call.name, call.arguments)
            for call in reply.calls
        ]
        calls = [self._fit_to_resend(call, index) for index, call in enumerate(reply.calls)]
        self._messages += [assistant_message(reply.text, calls) | reply.reasoning, *map(tool_message, calls, results)]
        return self._request(self._load.tool_delay)

    def bad_calls(self, reply: Reply) -> int:
        toolbox = self._task.family.toolbox
        return sum(_cut_short(call, reply) or not toolbox.accepts(call.name, call.arguments) for call in reply.calls)

    def shape(self, measured: Sequence[StepSize]) -> TaskShape:
        return self._shape_of(measured)

    def _graded(self, reply: Reply) -> Ending:
        """Once the tools have been used, a right answer stands even if it also quotes a call."""
        reason = "output_limit" if reply.finish_reason == "length" else "answered"
        tools, used_tools = self._task.family.toolbox.schemas, self._steps > 1
        form = unparsed_call(reply, tools)
        if used_tools and (form == SWALLOWED or reason == "output_limit"):  # the parser has shown that it works
            form = None
        if (used_tools or not form) and self._task.grade(reply.text):
            return Ending(reason, solved=True)
        if form:
            return replace(self._failed(reply, UNPARSED_CALL), call_form=form)
        if reason == "output_limit":
            return self._failed(reply, reason)
        failure = "no_tool_call" if tools and not used_tools else self._task.why_failed(reply.text)
        return self._failed(reply, reason, failure)

    def _failed(self, reply: Reply, reason: str, failure: str | None = None) -> Ending:
        messages = [*self._messages, assistant_message(reply.text, reply.calls) | reply.reasoning]
        return Ending(reason, False, failure, transcript=partial(self._keep, failure or reason, messages))

    def _request(self, delay_s: float) -> Request:
        return Request(messages=self._messages, tools=self._task.family.toolbox.schemas, delay_s=delay_s)

    def _fit_to_resend(self, call: ToolCall, index: int) -> ToolCall:
        """vLLM parses the arguments of every earlier call, and answers 400 to a history with broken ones."""
        arguments = call.arguments if _is_json_object(call.arguments) else "{}"
        return ToolCall(call.id or call_id(self._steps, index), call.name or "unnamed", arguments)


def unparsed_call(reply: Reply, tools: Sequence[Message]) -> str | None:
    """The form of a call that the model wrote and the server did not parse, in a reply that came without calls."""
    if not tools:
        return None
    said, reasoning = without_reasoning(reply.text), " ".join(reply.reasoning.values())
    # A call that is only thought of does not count, unless the model stopped on it.
    stopped_on = "" if reply.finish_reason == "length" else f"{reasoning} {reply.text}"
    if call := written_call(said or stopped_on, [tool["function"]["name"] for tool in tools]):
        return call.form
    unseen_tokens = (reply.output_tokens or 0) - estimate_tokens(reply.text + reasoning)
    is_missing = stopped_on and unseen_tokens >= LEAST_CALL_TOKENS and (not said or announces_a_call(said))
    return SWALLOWED if is_missing or reply.finish_reason == "tool_calls" else None


def _cut_short(call: ToolCall, reply: Reply) -> bool:
    return reply.finish_reason == "length" and call is reply.calls[-1] and not _is_json_object(call.arguments)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
