"""What a control says about the cause of a loss, if it is the control that it should be."""

from loadgen.analysis.comparison.comparability import KV_TOLERANCE, why_unfit
from loadgen.analysis.comparison.differences import SIZING_FLAGS, server_differences
from loadgen.analysis.comparison.interval import estimate_change
from loadgen.analysis.comparison.launches import ComparedArm
from loadgen.analysis.comparison.results import Comparison, Difference, Metric
from loadgen.analysis.comparison.same_work import load_differences
from loadgen.core.warnings import Caveat, Kind


def control_rate(
    control: ComparedArm, metric: Metric, *, set_like: ComparedArm, sized_like: ComparedArm
) -> tuple[float | None, list[Caveat]]:
    """A control has one arm's KV size and the other's settings. Any other gives no rate, and a warning."""
    reason = why_unfit(control, sized_like) or _why_other_size(control, sized_like) or _why_unlike(control, set_like)
    if reason:
        return None, [Caveat(Kind.NO_CONTROL, f"{reason} Until then it is left out, and says nothing about the cause.")]
    if (rate := control.rate(metric)) is not None:
        return rate, []
    solve_rate = (set_like.rate(metric) or 0) / (set_like.rate("tasks_per_hour") or 1)
    assumption = Caveat(
        Kind.ASSUMED, f"The {control.name} was not graded, and is taken to solve the same share as the {set_like.name}."
    )
    return solve_rate * (control.rate("tasks_per_hour") or 0), [assumption]


def memory_share(comparison: Comparison, baseline: ComparedArm, candidate: ComparedArm) -> float | None:
    """Needs a significant loss. One in completed tasks will do, where the luck of grading blurs that in solved ones."""
    old, cut, new = comparison.baseline, comparison.control, comparison.candidate
    if old is None or cut is None or new is None or new >= old or comparison.interval is None:
        return None
    if (
        comparison.verdict != "slower"
        and estimate_change(baseline, candidate, "tasks_per_hour").ratio.verdict != "slower"
    ):
        return None
    return min(max((old - cut) / (old - new), 0.0), 1.0)


def _why_other_size(control: ComparedArm, other: ComparedArm) -> str | None:
    ours, theirs = control.typical, other.typical
    size, wanted = ours.summary.kv_cache_tokens, theirs.summary.kv_cache_tokens
    if not size or not wanted:
        return f"The KV size of the {control.name} or the {other.name} is unknown. Run them with --metrics-url."
    if abs(size - wanted) > max(KV_TOLERANCE * wanted, ours.summary.block_size or 0):
        return (
            f"The {control.name}'s KV size ({size:,} tokens) does not match the {other.name}'s ({wanted:,}). "
            "Start it again with another --num-gpu-blocks-override."
        )
    if any(each.name == "--max-model-len" for each in server_differences(ours.run.info, theirs.run.info)):
        return (
            f"The {control.name} and the {other.name} have different contexts, by which vLLM counts a KV size. "
            "Give both the same --max-model-len."
        )
    return None


def _why_unlike(control: ComparedArm, model: ComparedArm) -> str | None:
    ours, theirs = model.launches[0], control.launches[0]
    found = [*server_differences(ours.run.info, theirs.run.info), *load_differences(ours.run, theirs.run)]
    if names := [each.name for each in found if not _is_sizing(each, control)]:
        return (
            f"The {control.name} should be the {model.name} with another KV size, but they also differ in "
            f"{', '.join(names)}. Run it again with the {model.name}'s."
        )
    return None


def _is_sizing(difference: Difference, control: ComparedArm) -> bool:
    """A hybrid model starts with no more sequences than blocks, and a limit that is never met changes nothing."""
    if difference.name == "--max-num-seqs" and (sequences := difference.candidate or "").isdecimal():
        info = control.typical.run.info
        return int(sequences) >= min(info.agents, info.server.blocks or info.agents)
    return difference.name in (*SIZING_FLAGS, "--max-model-len")
