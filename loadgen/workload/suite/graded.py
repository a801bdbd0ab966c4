"""A task that the model works on by itself: its tool calls are run, and its answer is graded."""

from collections.abc import Sequence

import msgspec

from loadgen.core.shape import StepSize, TaskShape
from loadgen.workload.conversation import Ending, Reply, Request, ShapeOf
from loadgen.workload.load import Load
from loadgen.workload.messages import ToolCall, assistant_message, call_id, tool_message
from loadgen.workload.suite.families import SuiteTask

CUT_SHORT = "Error: this call was cut short by the output limit, so it did not run. Send a shorter one."


class GradedConversation:
    """The history only ever grows, so that each prompt extends the last and can be served from the cache."""

    def __init__(self, task: SuiteTask, load: Load, shape_of: ShapeOf) -> None:
        self.family = task.family.name
        self._task = task
        self._load = load
        self._shape_of = shape_of
        self._messages = list(task.opening)
        self._steps = 0

    def begin(self) -> Request:
        return self._request(delay_s=0.0)

    def advance(self, reply: Reply) -> Request | Ending:
        self._steps += 1
        if not reply.calls:
            reason = "output_limit" if reply.finish_reason == "length" else "answered"
            return Ending(reason, solved=self._task.grade(reply.text))
        if self._steps >= self._load.max_steps:
            return Ending("step_limit", solved=False)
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

    def _request(self, delay_s: float) -> Request:
        return Request(messages=self._messages, tools=self._task.family.toolbox.schemas, delay_s=delay_s)

    def _fit_to_resend(self, call: ToolCall, index: int) -> ToolCall:
        """vLLM parses the arguments of every earlier call, and answers 400 to a history with broken ones."""
        arguments = call.arguments if _is_json_object(call.arguments) else "{}"
        return ToolCall(call.id or call_id(self._steps, index), call.name or "unnamed", arguments)


def _cut_short(call: ToolCall, reply: Reply) -> bool:
    return reply.finish_reason == "length" and call is reply.calls[-1] and not _is_json_object(call.arguments)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
