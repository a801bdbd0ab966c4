"""Why graded tasks were not solved, and whether the server's tool parser is to blame."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from loadgen.analysis.run.cures import tool_parser_cure
from loadgen.analysis.run.summary import FamilyResult
from loadgen.core.records import UNPARSED_CALL, Run, TaskRecord
from loadgen.core.warnings import Caveat, Kind

# Shares of the completed tasks. A weak model spoils a call now and then, at any step; a wrong parser fails the first.
MOST_UNPARSED = 0.5
MOST_UNPARSED_AT_ONCE = 0.2
LEAST_UNPARSED = 3  # fewer may be bad luck, unless no call at all was parsed


def by_family(run: Run) -> list[FamilyResult]:
    if all(task.solved is None for task in run.tasks):
        return []
    families: dict[str, list[TaskRecord]] = defaultdict(list)
    for task in run.tasks:
        if task.outcome != "unfinished":
            families[str(task.family)].append(task)
    return [
        FamilyResult(
            family=family,
            tasks=len(tasks),
            solved=sum(bool(task.solved) for task in tasks),
            failures=dict(Counter(_cause(task) for task in tasks if not task.solved).most_common()),
        )
        for family, tasks in sorted(families.items())
    ]


def _cause(task: TaskRecord) -> str:
    if task.outcome != "completed":
        return task.outcome
    return task.failure or (task.reason if task.reason and task.reason != "answered" else "wrong_answer")


def wrong_parser(run: Run) -> Caveat | None:
    """Tasks that end on a call are short, so many of them make a server look fast."""
    unparsed, completed = _unparsed(run)
    if not unparsed:
        return None
    with_calls = {step.task for step in run.steps if step.tool_calls}
    at_once = sum(task.task not in with_calls for task in unparsed)
    many = len(unparsed) >= MOST_UNPARSED * completed or at_once >= MOST_UNPARSED_AT_ONCE * completed
    if not many or (with_calls and len(unparsed) < LEAST_UNPARSED):
        return None
    return Caveat(
        Kind.WRONG_PARSER,
        f"The server did not parse the model's tool calls, so {len(unparsed):,} of {completed:,} tasks ended early. "
        "Tasks an hour, task times and energy a task are unknown.",
        _cure(run, unparsed),
    )


def early_endings(run: Run) -> Iterator[Caveat]:
    """Those that are the model's own doing, and so leave the rate standing."""
    unparsed, completed = _unparsed(run)
    flatters = "Such tasks are short, and raise tasks an hour."
    if unparsed and not wrong_parser(run):
        cause = f"{len(unparsed):,} of {completed:,} tasks ended on a tool call that the server could not parse."
        yield Caveat(Kind.FAILED_TASKS, f"{cause} {flatters}", "Go by the solved tasks an hour.")
    if (idle := sum(task.failure == "no_tool_call" for task in run.tasks)) >= max(2, MOST_UNPARSED * completed):
        yield Caveat(
            Kind.FAILED_TASKS,
            f"In {idle:,} of {completed:,} tasks the model called no tool. {flatters}",
            "Check that the chat template shows the tools, or use --scripted, which does the work with any model.",
        )


def _unparsed(run: Run) -> tuple[list[TaskRecord], int]:
    completed = [task for task in run.tasks if task.outcome == "completed"]
    return [task for task in completed if task.reason == UNPARSED_CALL], len(completed)


def _cure(run: Run, unparsed: Iterable[TaskRecord]) -> str:
    [(form, _)] = Counter(task.call_form for task in unparsed).most_common(1)
    return tool_parser_cure(run.info.server, form)
