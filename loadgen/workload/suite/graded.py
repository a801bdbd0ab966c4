"""A task that the model works on by itself: its tool calls are run, and its answer is graded."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from loadgen.core.records import UNPARSED_CALL, Transcript
from loadgen.core.shape import StepSize, TaskShape
from loadgen.core.vllm.tool_parsers import SWALLOWED, written_call
from loadgen.workload.conversation import Ending, Reply, Request, ShapeOf
from loadgen.workload.load import Load
from loadgen.workload.messages import Message, ToolCall, assistant_message, call_id, tool_message
from loadgen.workload.suite.families import SuiteTask
from loadgen.workload.suite.final_answer import announces_a_call, without_reasoning
from loadgen.workload.tokens import estimate_tokens

Keep = Callable[[str, Sequence[Message]], Transcript | None]  # given the cause of a failure, and the conversation

LEAST_CALL_TOKENS = 8
CUT_SHORT = "Error: this call was cut short by the output limit, so it did not run. Send a shorter one."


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
