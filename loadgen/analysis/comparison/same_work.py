"""Whether two arms were given the same tasks, and did them equally well."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from math import sqrt
from statistics import fmean

from scipy.special import bdtr, ndtr

from loadgen.analysis.comparison.launches import ComparedArm
from loadgen.analysis.comparison.results import Difference
from loadgen.analysis.run.captured import is_captured
from loadgen.core.records import Run, TaskRecord
from loadgen.core.shape import TaskShape
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind

WORK_SETTINGS = (
    *("rate", "duration", "tool_delay", "users", "think_time", "time_scale", "max_wait", "max_steps", "natural"),
    *("warm_up", "max_tokens", "temperature", "thinking", "strict_tools", "extra_body", "context"),
)
PROMPT_TOLERANCE = 0.02
MAX_UNLIKE_SHARE = 0.02
SIZE_TOLERANCE = 0.05
SIGNIFICANCE = 0.05

Tasks = dict[Hashable, TaskRecord]


def apart(first: float, second: float, tolerance: float) -> bool:
    return abs(first - second) > tolerance * max(first, second)


def paired_tasks(first: Run, second: Run) -> tuple[Tasks, Tasks]:
    """Each run's tasks in the order that they started, under keys that are equal for the same task.

    Tasks are known by their numbers, unless their sizes show that the same ones were numbered in another order.
    """
    ours, theirs = _sizes(first), _sizes(second)
    by_number = sum(theirs.get(number) == size for number, size in ours.items())
    renumbered = len(set(ours.values()) & set(theirs.values())) > max(by_number, min(len(ours), len(theirs)) / 2)
    return _keyed(first, ours if renumbered else {}), _keyed(second, theirs if renumbered else {})


def _keyed(run: Run, keys: dict[int, Hashable]) -> Tasks:
    in_order = sorted(run.tasks, key=lambda task: (task.arrival_s, task.task))
    return {keys.get(task.task, task.task): task for task in in_order}


def _sizes(run: Run) -> dict[int, Hashable]:
    """For each task, its family and token counts, and how many just like it came before."""
    seen = Counter[Hashable]()
    sizes: dict[int, Hashable] = {}
    for shape in sorted(run.workload, key=lambda shape: shape.task):
        size = (shape.family, *((step.prompt_tokens, step.output.tokens) for step in shape.all_steps))
        seen[size] += 1
        sizes[shape.task] = (size, seen[size])
    return sizes


def load_differences(first: Run, second: Run) -> list[Difference]:
    """What the agents were asked to do differently: by the runs' settings, or else by the tasks themselves."""
    found = asked_differently(first, second)
    # Another model has another tokenizer, and then the same tasks come to other sizes.
    models = {first.info.server.model, second.info.server.model}
    if len(models) > 1 and (named := _named_tasks(first)) and named == _named_tasks(second):
        return found
    return found or list(_other_tasks(first, second))


def asked_differently(first: Run, second: Run) -> list[Difference]:
    ours, theirs = _load(first), _load(second)
    shared = (name for name in ours if name in theirs)
    return [Difference("load", name, ours[name], theirs[name]) for name in shared if ours[name] != theirs[name]]


def _load(run: Run) -> dict[str, str]:
    info = run.info
    load: dict[str, object] = {"agents": info.agents}
    if info.workload:
        load["workload"] = info.workload
    if "url" in info.settings and not is_captured(info):  # runs that did not record it could only use chat
        load["--api"] = info.api if info.api in ("messages", "responses") else "chat"
    load["measure"] = "a steady window" if info.window else "each task once"
    if info.window:
        load["sessions"] = len(run.workload)
    elif info.status == "finished" and not info.settings.get("duration"):
        load["tasks"] = len(run.tasks)
    names = (name for name in WORK_SETTINGS if name in info.settings and not (info.window and name == "duration"))
    load |= {f"--{name.replace('_', '-')}": info.settings[name] for name in names}
    if load.get("--temperature", 0) is None:  # the server's flags then decide how the model samples
        load["--temperature"] = "the model's own"
        if info.server.args is not None:
            flags = Flags.parse(info.server.args).values
            load["sampling defaults"] = {name: flags[name] for name in flags if "generation-config" in name}
    return {name: _setting_text(value) for name, value in load.items()}


def _setting_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return f"{value:,.10g}"
    return "not set" if not value else value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _named_tasks(run: Run) -> list[object]:
    settings = run.info.settings
    return [settings[name] for name in ("tasks", "trace", "seed", "prompt_tokens", "output_tokens") if name in settings]


def _other_tasks(first: Run, second: Run) -> Iterator[Difference]:
    shapes, twins = ({shape.task: shape for shape in run.workload} for run in (first, second))
    numbers = [(task.task, twin.task) for _, task, twin in _completed_by_both(first, second)]
    numbers = [(number, number) for number in shapes] if first.info.window else numbers
    pairs = [(shapes[ours], twins[theirs]) for ours, theirs in numbers if ours in shapes and theirs in twins]
    unlike = [pair for pair in pairs if not _start_alike(*pair)]
    if len(unlike) > MAX_UNLIKE_SHARE * len(pairs):
        examples = (f"{shape.family}, {shape.steps[0].prompt_tokens:,} tokens" for shape in unlike[0])
        yield Difference("load", f"the first prompt of {len(unlike):,} of {len(pairs):,} tasks", *examples)
    # A model's own answers shape the later steps of a graded task, and the lengths of replies that are not forced.
    elif pairs and all(task.solved is None for task in (*first.tasks, *second.tasks)):
        before, after = (_mean_tokens(side) for side in zip(*pairs, strict=True))
        for kind in ("prompt", "output")[: 1 if first.info.settings.get("natural") else 2]:
            if apart(before[kind], after[kind], SIZE_TOLERANCE):
                yield Difference("load", f"{kind} tokens a task", f"{before[kind]:,.0f}", f"{after[kind]:,.0f}")


def solved_differently(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[Caveat]:
    if any(launch.summary.solved_basis != "graded" for launch in (*baseline.launches, *candidate.launches)):
        return
    solved = [sum(launch.summary.solved or 0 for launch in arm.launches) for arm in (baseline, candidate)]
    tasks = [sum(launch.summary.tasks for launch in arm.launches) for arm in (baseline, candidate)]
    if (chance := _paired_chance(baseline, candidate)) is None:
        chance = _unpaired_chance(solved, tasks)
    if chance < SIGNIFICANCE:
        yield (
            Caveat(
                Kind.OTHER_ANSWERS,
                f"The baseline solved {solved[0]:,} of {tasks[0]:,} tasks and the candidate {solved[1]:,} of "
                f"{tasks[1]:,}, a larger gap than luck explains "
                f"({'p < 0.001' if chance < 0.001 else f'p = {chance:.3f}'}). So the change is not only in speed.",
                "`loadgen lossless` checks whether the answers changed.",
            )
        )


def _completed_by_both(first: Run, second: Run) -> Iterator[tuple[Hashable, TaskRecord, TaskRecord]]:
    ours, theirs = paired_tasks(first, second)
    for key, task in ours.items():
        if (twin := theirs.get(key)) and task.outcome == twin.outcome == "completed":
            yield key, task, twin


def _start_alike(first: TaskShape, second: TaskShape) -> bool:
    sizes = (first.steps[0].prompt_tokens, second.steps[0].prompt_tokens)
    return first.family == second.family and not apart(*sizes, PROMPT_TOLERANCE)


def _mean_tokens(shapes: Sequence[TaskShape]) -> dict[str, float]:
    return {
        "prompt": fmean(sum(step.prompt_tokens for step in shape.all_steps) for shape in shapes),
        "output": fmean(sum(step.output.tokens for step in shape.all_steps) for shape in shapes),
    }


def _paired_chance(baseline: ComparedArm, candidate: ComparedArm) -> float | None:
    """McNemar's exact test. A task counts once, however many launches did it. None if few tasks are shared."""
    leads = Counter[Hashable]()
    for ours, theirs in zip(baseline.launches, candidate.launches, strict=False):
        if ours.run.info.seed == theirs.run.info.seed:
            for key, task, twin in _completed_by_both(ours.run, theirs.run):
                leads[ours.run.info.seed, key] += bool(twin.solved) - bool(task.solved)
    if len(leads) <= min(arm.typical.summary.tasks for arm in (baseline, candidate)) / 2:
        return None
    gained, lost = sum(lead > 0 for lead in leads.values()), sum(lead < 0 for lead in leads.values())
    return 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))


def _unpaired_chance(solved: Sequence[int], tasks: Sequence[float]) -> float:
    share = sum(solved) / sum(tasks)
    deviation = sqrt(share * (1 - share) * (1 / tasks[0] + 1 / tasks[1]))
    return 2 * float(ndtr(-abs(solved[0] / tasks[0] - solved[1] / tasks[1]) / deviation)) if deviation else 1.0
