"""What a study ends in: one recommendation, and a few sentences on it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loadgen.analysis.comparison.results import Comparison, Gate
from loadgen.analysis.run.summary import Summary
from loadgen.core.accuracy import STATUS_WORDS
from loadgen.report.document import Paragraph
from loadgen.report.run.text import provenance
from loadgen.report.study import sentences
from loadgen.report.study.sentences import Contest
from loadgen.report.units import counted, joined, number, signed_percent, vllm
from loadgen.study.results import ArmReport, Recommendation, Study


def subtitle(study: Study) -> str:
    arms = study.arms.values()
    sources = dict.fromkeys(arm.source for arm in arms)
    origins = [_origin([arm for arm in arms if arm.source == source]) for source in sources]
    facts = (
        (arm.model, arm.card, counted(arm.agents, "agent"), counted(arm.tasks + arm.errored + arm.too_long, "task"))
        for arm in arms
    )
    shared = (values[0] for values in zip(*facts, strict=True) if len(set(values)) == 1)
    interrupted = "INTERRUPTED" if study.status != "finished" else None
    source, release = " and ".join(origins) or study.source, vllm(*(arm.vllm_version for arm in arms))
    return " · ".join(filter(None, [source, interrupted, release, *shared]))


def conclusion(study: Study) -> list[str]:
    """The first sentence stands alone."""
    advice, name = study.recommendation, explained_arm(study)
    if name is None:
        return ["No recommendation: no candidate could be compared with its baseline."]
    contest = Contest.of(study, name)
    if advice is None and (len(study.own_arms) == 2 or not study.ranking):
        return [sentences.verdict(contest), *sentences.reasons(contest)]
    if advice is None:
        why = "the study was interrupted" if study.status != "finished" else "no candidate got a verdict"
        return [f"No recommendation: {why}. The warnings say what to do."]
    if advice.arm == name:
        use = f"Use {named(study.details[name])}{contest.mark}: it {sentences.result(contest)}."
        return [use, *sentences.reasons(contest), *_ties(study, advice), *_on_other_releases(study, name)]
    if len(study.comparisons) == 1:
        return [*_against_the_candidate(study.details[name], contest), *sentences.reasons(contest)]
    if contest.comparison.answers == "not_equivalent":
        return [_for_a_baseline(study, advice, contest), *_ties(study, advice), sentences.verdict(contest)]
    return [
        _for_a_baseline(study, advice, contest),
        *_ties(study, advice),
        story(contest),
        *_on_other_releases(study, name),
    ]


def _on_other_releases(study: Study, name: str) -> Iterator[str]:
    """The same flags, where they were tried on another release too."""
    ours = study.details[name]
    for other in study.comparisons:
        if (theirs := study.details[other]).flags == ours.flags and theirs.vllm_version != ours.vllm_version:
            release = "" if str(theirs.vllm_version) in theirs.label else f"on vLLM {theirs.vllm_version}, "
            yield f"With the same flags, {release}{theirs.label} {sentences.result(Contest.of(study, other))}."


def explained_arm(study: Study) -> str | None:
    """The recommended candidate. Or else the first with a clear result, against the recommended baseline if any is."""
    best = study.recommendation and study.recommendation.arm

    def interest(name: str) -> tuple[bool, ...]:
        comparison = study.comparisons[name]
        clear = comparison.verdict != "inconclusive" or comparison.answers == "not_equivalent"
        return name == best, study.details[name].baseline == best, clear, comparison.interval is not None

    return max(study.comparisons, key=interest, default=None)


def other_stories(study: Study) -> list[str]:
    """Why each clearly faster or slower candidate is so, but for the one that the conclusion explains."""
    clear = (name for name, each in study.comparisons.items() if each.verdict != "inconclusive")
    contests = (Contest.of(study, name) for name in clear if name != explained_arm(study))
    return [story(contest) for contest in contests if sentences.reasons(contest)]


def story(contest: Contest) -> str:
    subject = re.sub(r"^(the|your) ", lambda word: word[0].capitalize(), contest.label)  # a name keeps its case
    return " ".join([f"{subject} {sentences.result(contest)}.", *sentences.reasons(contest)])


def named(arm: ArmReport) -> str:
    """Such as "fp8, with `--kv-cache-dtype fp8` and 8 agents"."""
    unsaid = (choice for choice in arm.choices if not arm.label.endswith(choice.replace("vLLM ", " on ")))
    choices = [*([f"`{shlex.join(arm.flags)}`"] if arm.flags else []), *unsaid]
    return f"{arm.label}, with {joined(choices)}" if choices else arm.label


def max_loss_lines(study: Study) -> Iterator[Paragraph]:
    """For each outcome of --max-loss, a sentence that names the candidates which had it."""
    mark = " (simulated)" if study.source == "simulated" else ""
    outcomes = defaultdict(list)
    for name, comparison in study.comparisons.items():
        if gate := comparison.gate:
            lead = f"{'Passed' if gate.passed else 'Failed'} --max-loss {100 * gate.max_loss:g}%{mark}"
            is_known = comparison.change is not None and (comparison.interval or comparison.too_short)
            change = f" ({signed_percent(comparison.change or 0)})" if is_known else ""
            outcomes[gate.passed, lead, _gate_remark(gate, comparison)].append(study.details[name].label + change)
    for (passed, lead, remark), arms in sorted(outcomes.items()):
        yield Paragraph(f"{lead}: {joined(arms)}{remark}.", "good" if passed else "bad")


def failures(study: Study) -> Iterator[str]:
    for name, report in study.details.items():
        if report.failure:
            orphans = [other for other, its in study.details.items() if its.baseline == name and other in study.arms]
            loss = f" Without it there is no verdict on {joined(orphans)}." if orphans else ""
            yield f"{name} has no result. {report.failure.rstrip('.')}.{loss}"


def _gate_remark(gate: Gate, comparison: Comparison) -> str:
    if gate.certain:
        return ""
    if not comparison.too_short and (comparison.interval is None or comparison.interval[0] == -1):
        return ", since these runs cannot tell how large a loss is"
    if comparison.interval_basis == "simulator_error":
        return ", but the simulator's error is too wide to tell for certain. Real servers would settle it"
    return ", but the runs are too short to tell for certain. More tasks or more launches would settle it"


def _against_the_candidate(candidate: ArmReport, contest: Contest) -> Iterator[str]:
    comparison, mark = contest.comparison, contest.mark
    if comparison.answers == "not_equivalent":
        yield f"Do not use {named(candidate)}: it changes the answers, which no speed makes up for."
    elif comparison.verdict == "inconclusive":
        yield f"Keep the baseline{mark}: there is no clear gain from {named(candidate)}."
        yield f"It {sentences.result(contest)}."
        yield f"{'A study on real servers' if mark else 'More tasks or more launches'} would narrow that range."
    else:
        advice = "Do not turn on" if comparison.only_adds_speculation else "Do not use"
        yield f"{advice} {named(candidate)}{mark}: it {sentences.result(contest)}."


def _for_a_baseline(study: Study, advice: Recommendation, contest: Contest) -> str:
    report, verb = study.details[advice.arm], sentences.verb(contest.comparison)
    others = [rank for rank in study.ranking if rank.arm != advice.arm]
    if study.has_several_baselines:
        rate = number(study.rate(advice.arm))
        return f"Use {named(report)}{contest.mark}: it {verb} {rate} tasks an hour, and no arm is clearly faster."
    which = "" if named(report) in ("base", "baseline") else f", {named(report)}"
    that_ran = " that ran" * (len(study.ranking) < len(study.own_arms))
    if all(rank.verdict == "slower" for rank in others):
        return f"Keep the baseline{which}{contest.mark}: every other arm{that_ran} {verb} fewer tasks an hour."
    kept = " with the same answers" * any(rank.verdict == "changes_answers" for rank in others)
    return f"Keep the baseline{which}{contest.mark}: no other arm is clearly faster{kept}."


def _ties(study: Study, advice: Recommendation) -> Iterator[str]:
    noise = "the simulator's error" if study.source == "simulated" else "the noise"
    if labels := [study.details[name].label for name in advice.ties]:
        yield f"The gap to {joined(labels)} is within {noise}."


def _origin(arms: Sequence[Summary]) -> str:
    """That of the least trusted arm, which must not hide that the others are fitted."""
    least_trusted = max(arms, key=_doubt)
    statuses = {arm.calibration.status for arm in arms if arm.calibration}
    return provenance(least_trusted) + f" that was {STATUS_WORDS['fitted']}" * (statuses == {"fitted", "extrapolated"})


def _doubt(arm: Summary) -> int:
    return list(STATUS_WORDS).index(arm.calibration.status) if arm.calibration else 0
