"""Whether two arms were given the same tasks, whether their rates can be compared, and what a reader must then know."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from math import erfc, sqrt
from operator import truediv
from statistics import fmean

from loadgen.analysis.comparison.launches import ComparedArm, Launch, is_copy
from loadgen.analysis.comparison.results import AcceptanceBasis, Difference
from loadgen.analysis.run.warnings import distortions
from loadgen.core.records import Run, TaskRecord
from loadgen.core.shape import TaskShape
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind

MAX_LOST_SHARE = 0.02  # of a run's tasks; a smaller loss widens the interval
PACED_SHARE = 0.8  # of the offered rate; a server that keeps up falls short of it by its last tasks' time
LOAD_TOLERANCE = 0.05
LEAST_BUSY = 0.05  # of the agents' time
KV_TOLERANCE = 0.03
CLOSED_LOOP = "To compare capacities, run a fixed number of --agents, without --rate or a trace's arrival times."

_ENDINGS = {"interrupted": "was interrupted", "failed": "failed before its end"}
_ACCEPTANCE_ORIGINS = {
    "assumed": "is assumed or given, not counted in these runs",
    "from_text": "is worked out from the workload's text",
    "synthetic": "is synthetic, set by a flag and not by the model",
    "forced_text": "was counted on forced text",
}

WORK_SETTINGS = (
    *("rate", "duration", "tool_delay", "users", "think_time", "time_scale", "max_wait", "max_steps", "natural"),
    *("warm_up", "max_tokens", "temperature", "thinking", "strict_tools", "extra_body", "context"),
)
PROMPT_TOLERANCE = 0.02
MAX_UNLIKE_SHARE = 0.02
SIZE_TOLERANCE = 0.05
SIGNIFICANCE = 0.05

Tasks = dict[Hashable, TaskRecord]


def why_unfit(arm: ComparedArm, other: ComparedArm) -> str | None:
    """Why `arm`'s rate cannot be set against `other`'s."""
    for number, launch in enumerate(arm.launches, 1):
        summary = launch.summary
        who = f"The {arm.name}" if len(arm.launches) == 1 else f"Launch {number} of the {arm.name}"
        if summary.partial:
            ending = _ENDINGS.get(summary.status, "did not finish")
            return f"{who} {ending}, so its run is partial. Run it again, to its end."
        if not summary.tasks or not summary.wall_s:
            return f"{who} completed no task."
        if lost_share(launch, other.typical) > MAX_LOST_SHARE:
            return f"{who} lost too many tasks: {_losses(launch)}"
        for reason in distortions(launch.run, summary):
            return f"{who} does not show its server's speed. {reason}"
    return None


def why_other_work(differences: Sequence[Difference]) -> str:
    listed = "; ".join(f"{each.name}: {each.baseline} against {each.candidate}" for each in differences)
    return (
        f"The two runs did different work ({listed}), so their rates say nothing about the servers. "
        "Run both with the same load, or add --compare-loads if the load is what you are comparing."
    )


def why_load_decides(baseline: ComparedArm, candidate: ComparedArm) -> str | None:
    """Where tasks arrive on a schedule, a server that keeps up does as many as arrive, however fast it is."""
    pair = (baseline.typical, candidate.typical)
    paced = [kept_up(launch) for launch in pair]
    offered = [launch.summary.offered_per_hour or 0 for launch in pair]
    if all(paced):
        ours, theirs = (launch.summary.task_s.p50 if launch.summary.task_s else 0 for launch in pair)
        return (
            "Tasks arrived on a schedule and both servers kept up, so tasks an hour is the offered load. "
            f"The median task took {ours:,.1f} s on the baseline and {theirs:,.1f} s on the candidate. {CLOSED_LOOP}"
        )
    if any(paced) and apart(min(offered), max(offered), LOAD_TOLERANCE):
        return f"The servers were offered different loads, and one did only the tasks that arrived. {CLOSED_LOOP}"
    return None if any(offered) else _why_waits_decide(*pair)


def _why_waits_decide(*pair: Launch) -> str | None:
    """Agents that nearly always wait finish as many tasks on a far slower server."""
    served_s = [[step.latency_s for step in launch.run.steps] for launch in pair]
    spans_s = [launch.summary.agents * max(step.end_s for step in launch.run.steps) for launch in pair]
    waits = all(any(step.delay_s for shape in launch.run.workload for step in shape.steps) for launch in pair)
    busy, (ours, theirs) = max(map(truediv, map(sum, served_s), spans_s)), map(fmean, served_s)
    if not waits or busy > LEAST_BUSY or not apart(ours, theirs, 2 * LOAD_TOLERANCE):
        return None
    return (
        f"The agents spent {1 - busy:.0%} of their time in the workload's waits, so tasks an hour hides the servers' "
        f"speed. A request took {ours:,.2f} s on the baseline and {theirs:,.2f} s on the candidate. Run both with "
        "more --agents, or a shorter --max-wait."
    )


def kept_up(launch: Launch) -> bool:
    summary = launch.summary
    if not summary.offered_per_hour or summary.overloaded:
        return False
    return (summary.tasks_per_hour or 0) >= PACED_SHARE * summary.offered_per_hour


def doubts(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[Caveat]:
    """For a comparison that has an interval."""
    yield from _solved_differently(baseline, candidate)
    for arm in (baseline, candidate):
        yield from _lost_tasks(arm)
        yield from _unsteady_cache(arm)
    if len({_compacted_for(arm.typical) for arm in (baseline, candidate)}) > 1:
        yield Caveat(
            Kind.NOT_COMPARABLE,
            "The servers' contexts differ, so their agents summarised different amounts of history. What that does "
            "to the answers is not measured.",
            "Give both the same --max-model-len.",
        )
    simulated = (arm.typical.summary for arm in (baseline, candidate) if arm.typical.summary.source == "simulated")
    if not all(summary.calibration and summary.calibration.rate_factors for summary in simulated):
        yield Caveat(
            Kind.ASSUMED,
            "A simulated run was stored without its error, so that is assumed.",
            "Simulate it again to get its own.",
        )
    if any(arm.typical.summary.offered_per_hour for arm in (baseline, candidate)):
        yield Caveat(
            Kind.NOT_COMPARABLE,
            "Tasks arrived on a schedule, which caps tasks an hour, so the servers may differ by more than this shows.",
            CLOSED_LOOP,
        )


def _compacted_for(launch: Launch) -> int | None:
    if window := launch.run.info.window:
        return window.compacted_for
    return launch.run.info.server.max_model_len if launch.summary.compactions else None


def repeats(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[Caveat]:
    for arm in (baseline, candidate):
        if arm.copies:
            yield Caveat(
                Kind.NOT_COMPARABLE, f"The {arm.name}'s folder holds copies of one run, which count as one launch."
            )
    measured = (launch.run for launch in baseline.launches if launch.summary.source == "measured")
    if any(is_copy(run, launch.run) for run in measured for launch in candidate.launches):
        yield Caveat(
            Kind.NOT_COMPARABLE, "The same run stands in both the baseline and the candidate.", "Check the two folders."
        )


def acceptance_basis(launch: Launch) -> AcceptanceBasis | None:
    """None where the server does not draft, or its model's own answers decided which drafts passed."""
    summary = launch.summary
    simulated = summary.calibration.acceptance if summary.calibration else None
    if not launch.speculates or simulated == "logged":
        return None
    if simulated == "from_text":
        return "from_text"
    if simulated in ("assumed", "given"):
        return "assumed"
    if simulated == "synthetic" or "synthetic" in launch.speculation:
        return "synthetic"
    forced = summary.workload not in (None, "graded") and not launch.run.info.settings.get("natural")
    return "forced_text" if forced else None


def acceptance_warning(basis: AcceptanceBasis) -> Caveat:
    return Caveat(
        Kind.ACCEPTANCE_DECIDES,
        f"The draft acceptance {_ACCEPTANCE_ORIGINS[basis]}, and the speed of speculation depends on it.",
        "`loadgen run` on graded tasks, with the real model, measures it.",
    )


def lost_share(launch: Launch, other: Launch) -> float:
    """The share of its tasks that a run lost. A task that was too long for both runs favours neither."""
    if window := launch.run.info.window:
        left_out = max(0, window.too_long - (other.run.info.window.too_long if other.run.info.window else 0))
        failed = sum(step.failed for step in launch.run.steps)
        return left_out / max(1, len(launch.run.workload)) + failed / len(launch.run.steps)
    lost = launch.summary.errored
    if launch.summary.too_long:
        ours, theirs = paired_tasks(launch.run, other.run)
        too_long = [key for key, task in ours.items() if task.outcome == "too_long"]
        lost += sum(key not in theirs or theirs[key].outcome != "too_long" for key in too_long)
    return lost / len(launch.run.tasks)


def _lost_tasks(arm: ComparedArm) -> Iterator[Caveat]:
    worst = max(arm.launches, key=lambda launch: launch.summary.errored + launch.summary.too_long)
    if worst.summary.errored or worst.summary.too_long:
        yield Caveat(
            Kind.FAILED_TASKS, f"The {arm.name} lost tasks, which took time and are not counted: {_losses(worst)}"
        )


def _losses(launch: Launch) -> str:
    summary = launch.summary
    counts = {"ended in errors": summary.errored, "outgrew the context": summary.too_long}
    cure = "Raise vLLM's --max-model-len." if summary.too_long > summary.errored else "`loadgen report` shows them."
    listed = " and ".join(f"{count:,} {how}" for how, count in counts.items() if count)
    return f"{listed}. {cure}" if launch.run.info.window else f"of {len(launch.run.tasks):,}, {listed}. {cure}"


def _unsteady_cache(arm: ComparedArm) -> Iterator[Caveat]:
    sizes = sorted(filter(None, (launch.summary.kv_cache_tokens for launch in arm.launches)))
    if sizes and apart(sizes[0], sizes[-1], KV_TOLERANCE):
        yield Caveat(
            Kind.NOT_COMPARABLE,
            f"The {arm.name}'s launches had KV sizes from {sizes[0]:,} to {sizes[-1]:,} tokens, which adds to the "
            "noise.",
            "--kv-cache-memory-bytes gives every launch the same size.",
        )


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
    if "url" in info.settings and not info.is_captured:  # runs that did not record it could only use chat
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


def _solved_differently(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[Caveat]:
    if any(launch.summary.solved_basis != "graded" for launch in (*baseline.launches, *candidate.launches)):
        return
    solved = [sum(launch.summary.solved or 0 for launch in arm.launches) for arm in (baseline, candidate)]
    tasks = [sum(launch.summary.tasks for launch in arm.launches) for arm in (baseline, candidate)]
    if (chance := _paired_chance(baseline, candidate)) is None:
        chance = _unpaired_chance(solved, tasks)
    if chance < SIGNIFICANCE:
        yield Caveat(
            Kind.OTHER_ANSWERS,
            f"The baseline solved {solved[0]:,} of {tasks[0]:,} tasks and the candidate {solved[1]:,} of "
            f"{tasks[1]:,}, a larger gap than luck explains "
            f"({'p < 0.001' if chance < 0.001 else f'p = {chance:.3f}'}). So the change is not only in speed.",
            "`loadgen lossless` checks whether the answers changed.",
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
    from scipy.special import bdtr  # at the top, every command would wait for it

    gained, lost = sum(lead > 0 for lead in leads.values()), sum(lead < 0 for lead in leads.values())
    return 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))


def _unpaired_chance(solved: Sequence[int], tasks: Sequence[float]) -> float:
    share = sum(solved) / sum(tasks)
    deviation = sqrt(share * (1 - share) * (1 / tasks[0] + 1 / tasks[1]))
    return erfc(abs(solved[0] / tasks[0] - solved[1] / tasks[1]) / deviation / sqrt(2)) if deviation else 1.0
