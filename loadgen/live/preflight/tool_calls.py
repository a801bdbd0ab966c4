"""Whether the server parses the model's tool calls. If not, each graded task would end at its first step."""

from collections import Counter
from dataclasses import replace

from loadgen.analysis.run.cures import tool_parser_cure
from loadgen.core.errors import ServerError
from loadgen.core.records import ServerInfo
from loadgen.core.vllm.tool_parsers import SWALLOWED
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import Dialect
from loadgen.workload.conversation import Workload
from loadgen.workload.suite.workload import unparsed_call

CALL_PROBE_TOKENS = 384
TASKS_TRIED = 5
ENOUGH = 3  # tasks whose call is lost, with none parsed


async def require_parsed_calls(client: Client, dialect: Dialect, workload: Workload, server: ServerInfo) -> None:
    """One parsed call ends the check. What it cannot decide is left to the run, which watches for the same."""
    sampling = replace(dialect.sampling, thinking=False, temperature=0)
    asking = replace(dialect, sampling=sampling)
    # A parser may swallow a call that it cannot read. With this choice vLLM shows the tools, and parses nothing.
    unparsed = replace(dialect, sampling=replace(sampling, extra_body={**sampling.extra_body, "tool_choice": "none"}))
    forms: Counter[str] = Counter()
    for task in range(TASKS_TRIED):
        request = workload.open(task).begin()
        if not request.tools:
            continue
        reply = (await asking.send(client, request, CALL_PROBE_TOKENS)).reply
        if not reply or reply.calls:
            return
        form = unparsed_call(reply, request.tools)
        if form in (None, SWALLOWED) and (raw := (await unparsed.send(client, request, CALL_PROBE_TOKENS)).reply):
            form = unparsed_call(raw, request.tools) or form
        forms.update(filter(None, [form]))
        if task + 1 - forms.total() > TASKS_TRIED - ENOUGH:
            return
    if forms.total() >= ENOUGH:
        raise ServerError(
            "The server does not parse the model's tool calls, so each task would end at its first step, and the rate "
            f"would be far too high. {tool_parser_cure(server, forms.most_common(1)[0][0])}"
        )
