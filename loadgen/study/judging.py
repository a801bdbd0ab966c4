"""A candidate against its baseline, with what only a study knows: start commands, plain benchmark and answers."""

from collections.abc import Iterator, Mapping, Sequence
from math import log

from loadgen.analysis.comparison.comparability import apart
from loadgen.analysis.comparison.compare import compare_runs, gate
from loadgen.analysis.comparison.differences import SIZING_FLAGS, flag_settings
from loadgen.analysis.comparison.interval import UNSEEN_LAUNCHES
from loadgen.analysis.comparison.results import Comparison, Difference
from loadgen.core.records import Run
from loadgen.core.warnings import Caveat, Kind
from loadgen.lossless.results import LosslessComparison
from loadgen.study.arm import Arm
from loadgen.study.results import ArmReport
from loadgen.study.scenario.scenario import Scenario

STEADY_HOST = 0.1  # how far one stream's speed may differ between two launches of the same server

_UNKNOWN_START = (
    "It has its own start command, of which the simulator can tell nothing. If that starts another release, give the "
    "arm a vllm_version. Otherwise run this study on real servers."
)


def judge(
    scenario: Scenario,
    arm: Arm,
    runs: Mapping[str | None, Sequence[Run]],
    details: Mapping[str, ArmReport],
    answers: LosslessComparison | None,
) -> Comparison:
    baseline = next(other for other in scenario.arms if other.name == arm.baseline)
    ours, theirs = details[baseline.name], details[arm.name]
    programs = [] if arm.url or baseline.url else [scenario.commands_of(each).program() for each in (baseline, arm)]
    other_program = bool(programs) and programs[0] != programs[1]
    launched_once = len(ours.runs) == 1 or len(theirs.runs) == 1
    drift = host_drift(ours, details[theirs.control]) if theirs.control and launched_once else None
    never_relaunched = bool(arm.url or baseline.url) and not launched_once
    comparison = compare_runs(
        runs[baseline.name],
        runs[arm.name],
        control=runs.get(theirs.control, ()),
        reverse_control=runs.get(theirs.reverse_control, ()),
        compare_loads=arm.load != baseline.load,
        unseen_noise=abs(log(drift[0] / drift[1])) if drift else UNSEEN_LAUNCHES * never_relaunched,
        why_not=_UNKNOWN_START if scenario.simulated and other_program and arm.release == baseline.release else None,
    )
    comparison.differences = [each for each in comparison.differences if _was_chosen(each, baseline, arm)]
    if other_program:
        comparison.differences += _start_difference(comparison, *programs)
    comparison.gate = gate(comparison, scenario.max_loss)
    if drift:
        comparison.memory_share = None
        comparison.warnings.append(
            Caveat(
                Kind.NOT_STEADY,
                f"The host's speed varied: on one stream the baseline made {drift[0]:,.1f} tokens a second and its "
                f"control {drift[1]:,.1f}. The interval allows for that, and the cause of a loss is left open.",
                "Use --launches 3.",
            )
        )
    if streams := max(theirs.plain_tokens_per_s, default=None):
        before, after = ours.plain_tokens_per_s[streams], theirs.plain_tokens_per_s[streams]
        comparison.plain_change = after / before - 1 if before and after else None
    if scenario.lossless and not scenario.simulated:
        comparison.answers = answers.verdict if answers else "inconclusive"
    if comparison.answers == "not_equivalent" and comparison.verdict == "faster":
        comparison.verdict = "inconclusive"
    return comparison


def host_drift(baseline: ArmReport, control: ArmReport) -> tuple[float, float] | None:
    """One short stream needs next to no KV cache, so on it the control should repeat the baseline."""
    ours, theirs = baseline.plain_tokens_per_s.get(1), control.plain_tokens_per_s.get(1)
    return (ours, theirs) if ours and theirs and apart(ours, theirs, STEADY_HOST) else None


def _was_chosen(difference: Difference, baseline: Arm, candidate: Arm) -> bool:
    """A KV size under `simulation` stands for what a real server gets by itself. A model that moved is the same."""
    ours, theirs = baseline.real_flags, candidate.real_flags
    if baseline.url or candidate.url:
        return True
    if (
        difference.name in SIZING_FLAGS
        and difference.kind == "flag"
        and "config" not in ours
        and "config" not in theirs
    ):
        return flag_settings(ours).get(difference.name) != flag_settings(theirs).get(difference.name)
    return difference.name != "model" or ours.model != theirs.model or baseline.start != candidate.start


def _start_difference(comparison: Comparison, ours: Sequence[str], theirs: Sequence[str]) -> Iterator[Difference]:
    """One other word, such as an image's tag, together with another version, is one difference."""
    only_ours, only_theirs = (
        [word for word in one if word not in other] for one, other in ((ours, theirs), (theirs, ours))
    )
    other_version = any(each.kind == "version" for each in comparison.differences)
    if not (other_version and len(only_ours) <= 1 and len(only_theirs) <= 1):
        yield Difference("start", "start command", " ".join(ours), " ".join(theirs))
