"""What a study ends in: one recommendation, each comparison in words, and whether a plan held."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadgen.analysis.comparison.comparability import KV_TOLERANCE
from loadgen.analysis.comparison.differences import SIZING_FLAGS
from loadgen.analysis.comparison.results import SPECULATION, Comparison, Gate
from loadgen.analysis.run.summary import LATENCIES, Summary
from loadgen.core.accuracy import STATUS_WORDS
from loadgen.report.document import Paragraph
from loadgen.report.run_text import provenance
from loadgen.report.speculation import break_even_sentence
from loadgen.report.units import (
    counted,
    joined,
    joined_labels,
    number,
    percent,
    seconds,
    signed_percent,
    size_of_change,
    vllm,
)
from loadgen.study.results import ArmReport, PlanCheck, Recommendation, Study

NOTABLE_SHARE = 0.1  # of steps, moved from one reuse bucket to another
NOTABLE_CHANGE = 0.05
_FRACTIONS = {
    1 / 10: "A tenth",
    1 / 5: "A fifth",
    1 / 4: "A quarter",
    1 / 3: "A third",
    1 / 2: "Half",
    2 / 3: "Two thirds",
    3 / 4: "Three quarters",
    4 / 5: "Four fifths",
    9 / 10: "Nine tenths",
}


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
        return [verdict(contest), *reasons(contest)]
    if advice is None:
        why = "the study was interrupted" if study.status != "finished" else "no candidate got a verdict"
        return [f"No recommendation: {why}. The warnings say what to do."]
    if advice.arm == name:
        use = f"Use {named(study.details[name])}{contest.mark}: it {result(contest)}."
        return [use, *reasons(contest), *_ties(study, advice), *_on_other_releases(study, name)]
    if len(study.comparisons) == 1:
        return [*_against_the_candidate(study.details[name], contest), *reasons(contest)]
    if contest.comparison.answers == "not_equivalent":
        return [_for_a_baseline(study, advice, contest), *_ties(study, advice), verdict(contest)]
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
            yield f"With the same flags, {release}{theirs.label} {result(Contest.of(study, other))}."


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
    return [story(contest) for contest in contests if reasons(contest)]


@dataclass(frozen=True)
class Contest:
    """A candidate and its baseline, with all that the sentences speak of."""

    comparison: Comparison
    label: str
    baseline_label: str
    baseline: Summary
    candidate: Summary
    control: Summary | None

    @classmethod
    def of(cls, study: Study, name: str) -> "Contest":
        report = study.details[name]
        baseline = str(report.baseline)
        summaries = study.arms[baseline], study.arms[name], study.arms.get(report.control or "")
        return cls(study.comparisons[name], report.label, study.details[baseline].label, *summaries)

    @property
    def mark(self) -> str:
        return " (simulated)" if self.comparison.source == "simulated" else ""

    @property
    def kv_ratio(self) -> float:
        ours, theirs = self.baseline.kv_cache_tokens, self.candidate.kv_cache_tokens
        return theirs / ours if ours and theirs else 1.0


def story(contest: Contest) -> str:
    subject = re.sub(r"^(the|your) ", lambda word: word[0].capitalize(), contest.label)  # a name keeps its case
    return " ".join([f"{subject} {result(contest)}.", *reasons(contest)])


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
        yield f"It {result(contest)}."
        yield f"{'A study on real servers' if mark else 'More tasks or more launches'} would narrow that range."
    else:
        advice = "Do not turn on" if comparison.only_adds_speculation else "Do not use"
        yield f"{advice} {named(candidate)}{mark}: it {result(contest)}."


def _for_a_baseline(study: Study, advice: Recommendation, contest: Contest) -> str:
    report, does = study.details[advice.arm], verb(contest.comparison)
    others = [rank for rank in study.ranking if rank.arm != advice.arm]
    if study.has_several_baselines:
        rate = number(study.rate(advice.arm))
        return f"Use {named(report)}{contest.mark}: it {does} {rate} tasks an hour, and no arm is clearly faster."
    which = "" if named(report) in ("base", "baseline") else f", {named(report)}"
    that_ran = " that ran" * (len(study.ranking) < len(study.own_arms))
    if all(rank.verdict == "slower" for rank in others):
        return f"Keep the baseline{which}{contest.mark}: every other arm{that_ran} {does} fewer tasks an hour."
    kept = " with the same answers" * any(rank.verdict == "changes_answers" for rank in others)
    return f"Keep the baseline{which}{contest.mark}: no other arm is clearly faster{kept}."


def _ties(study: Study, advice: Recommendation) -> Iterator[str]:
    noise = "the simulator's error" if study.source == "simulated" else "the noise"
    if labels := [study.details[name].label for name in advice.ties]:
        yield f"The gap to {joined_labels(labels)} is within {noise}."


def _origin(arms: Sequence[Summary]) -> str:
    """That of the least trusted arm, which must not hide that the others are fitted."""
    least_trusted = max(arms, key=_doubt)
    statuses = {arm.calibration.status for arm in arms if arm.calibration}
    return provenance(least_trusted) + f" that was {STATUS_WORDS['fitted']}" * (statuses == {"fitted", "extrapolated"})


def _doubt(arm: Summary) -> int:
    return list(STATUS_WORDS).index(arm.calibration.status) if arm.calibration else 0


def verdict(contest: Contest) -> str:
    """A sentence that can stand alone."""
    comparison, label, mark = contest.comparison, contest.label, contest.mark
    if comparison.answers == "not_equivalent":
        return f"Do not use {label}: it changes the answers, which no speed makes up for."
    if comparison.interval is None:
        return f"No verdict on {label}{mark}. {comparison.why_no_interval or ''}".strip()
    lead = "No clear difference" if comparison.verdict == "inconclusive" else comparison.verdict.capitalize()
    return f"{lead}{mark}: {label} {result(contest)}."


def result(contest: Contest) -> str:
    """Such as "solves 56% fewer tasks an hour than plain (−57% to −55%)"."""
    comparison = contest.comparison
    change, plain = comparison.change or 0, comparison.plain_change or 0
    against = f"{'as' if _more(change) == 'about as many' else 'than'} {contest.baseline_label}"
    text = f"{verb(comparison)} {_more(change)} tasks an hour {against} ({interval_text(comparison.interval)})"
    if abs(plain) >= NOTABLE_CHANGE and (plain > 0) != (change > 0):
        text += f", though it makes {_more(plain)} tokens a second on short prompts"
    return text


def verb(comparison: Comparison) -> str:
    return "solves" if comparison.metric == "solved_per_hour" else "finishes"


def interval_text(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(signed_percent, interval or ()))


def reasons(contest: Contest) -> list[str]:
    """What the change may be put down to, and what it depends on."""
    comparison = contest.comparison
    if comparison.interval is None:
        return []
    if comparison.answers == "not_equivalent":
        return [f"It {result(contest)}."]
    return [*_credit(comparison), *_causes(contest), *_reverse_control(comparison), *_conditions(comparison)]


def interval_meaning(comparison: Comparison, study: Study) -> str:
    if comparison.interval_basis == "simulator_error":
        unsure = any(each.acceptance_basis in ("assumed", "from_text") for each in study.comparisons.values())
        return f"Ranges come from the simulator's own error{', and from any acceptance that it estimated' * unsure}."
    if comparison.provisional:
        return "Ranges are at 95%, and provisional until each server has been launched more than once."
    ours, theirs = comparison.launches
    return (
        f"Ranges are at 95%, from {f'{ours} launches of each' if ours == theirs else f'{ours} and {theirs} launches'}."
    )


def _credit(comparison: Comparison) -> Iterator[str]:
    servers = comparison.differences
    if comparison.load_differences:
        what = "The loads differ as well as the servers" if servers else "The loads differ"
        yield f"{what}, so this compares the two runs, and does not say that either server is the faster."
    elif len(servers) > 1:
        count = len(servers)
        yield f"The servers differ in {count} settings, so the verdict is on the two servers, not on one setting."
    elif comparison.flags_recorded is False:
        yield "The servers' flags were not all recorded, so the verdict is on the two servers, not on one flag."


def _causes(contest: Contest) -> Iterator[str]:
    comparison, baseline, candidate = contest.comparison, contest.baseline, contest.candidate
    share, ratio = comparison.memory_share, contest.kv_ratio
    again = f"{percent(_lost(candidate))} of its steps compute their history again, against {percent(_lost(baseline))}"
    if share is not None:
        if comparison.verdict == "inconclusive":
            yield "It does finish fewer tasks an hour, but the luck of grading blurs how many fewer it solves."
        smaller = f"its KV cache, which is {percent(1 - ratio)} smaller"
        yield f"{_fraction(share)} of the loss comes from {smaller if ratio < 1 else 'the size of its KV cache'}."
        if share < 0.9 and contest.control:
            yield from _other_loss("The rest" if share >= 0.05 else "The loss", contest, contest.control)
    elif comparison.verdict == "slower":
        if ratio < 1 - KV_TOLERANCE and _evicted(candidate) - _evicted(baseline) >= NOTABLE_SHARE / 2:
            yield f"Its KV cache is {percent(1 - ratio)} smaller, and {again}."
            if comparison.adds_speculation and contest.control is None:
                yield "A control would say how much of the loss that explains."
        elif ratio >= 1 - KV_TOLERANCE or _evicted(candidate) < NOTABLE_SHARE:
            yield from _other_loss("The loss", contest, baseline)
    elif comparison.verdict == "faster" and candidate.reuse and _lost(baseline) - _lost(candidate) >= NOTABLE_SHARE:
        cause = f"Its KV cache is {percent(ratio - 1)} larger" if ratio > 1 + KV_TOLERANCE else "It reuses more"
        yield f"{cause}: {again}."


def _other_loss(subject: str, contest: Contest, reference: Summary) -> Iterator[str]:
    """What the reuse buckets say of the candidate's loss against the baseline or the control."""
    comparison, candidate = contest.comparison, contest.candidate
    if reference.reuse is None or candidate.reuse is None:
        return
    whose = "the control" if reference is contest.control else "the baseline"
    evened_out = (*SIZING_FLAGS, "--max-model-len") if reference is contest.control else ()
    left = [
        each.name for each in (*comparison.differences, *comparison.load_differences) if each.name not in evened_out
    ]
    only_drafts = comparison.adds_speculation and comparison.flags_recorded and left == [SPECULATION]
    short, was_short = candidate.reuse.one_block_short, reference.reuse.one_block_short
    ours, theirs = reference.preemptions, candidate.preemptions
    if short - was_short >= NOTABLE_SHARE:
        when = "at every step" if candidate.reuse.full < 0.01 else f"in {percent(short)} of its steps"
        lead = f"{subject} is lost prefix reuse: speculation" if only_drafts else f"It reuses less than {whose}: it"
        yield f"{lead} recomputes the last cached block {when}."
    elif _evicted(candidate) - _evicted(reference) >= NOTABLE_SHARE:
        yield (
            f"It reuses less than {whose}: {percent(_lost(candidate))} of its steps compute their history again, "
            f"against {percent(_lost(reference))}."
        )
    elif ours is not None and theirs is not None and theirs - ours >= max(ours, NOTABLE_SHARE * candidate.steps):
        yield f"It reuses as much as {whose}, but it preempts {theirs:,} requests, against {ours:,}."
    elif only_drafts:
        yield f"It reuses as much as {whose}, so {subject.lower()} is most likely the cost of drafting."
    else:
        yield f"It reuses as much as {whose}, so {subject.lower()} does not come from the prefix cache."


def _evicted(summary: Summary) -> float:
    """Where speculation drops the last block, a step with only one to reuse counts as `none` without any eviction."""
    drops_a_block = summary.reuse is not None and summary.reuse.one_block_short >= NOTABLE_SHARE
    return _lost(summary) - ((summary.only_block_missed or 0) if drops_a_block else 0)


def _lost(summary: Summary) -> float:
    return summary.reuse.partial + summary.reuse.none if summary.reuse else 0.0


def _reverse_control(comparison: Comparison) -> Iterator[str]:
    if comparison.reverse_control is not None and comparison.baseline:
        change = comparison.reverse_control / comparison.baseline - 1
        yield f"With as large a KV cache as the baseline's, it {verb(comparison)} {_more(change)} tasks an hour."


def _conditions(comparison: Comparison) -> Iterator[str]:
    if comparison.speculation:
        wins = ((comparison.change or 0) > 0) == comparison.adds_speculation
        yield break_even_sentence(
            comparison.speculation,
            comparison.break_even_length,
            comparison.published_lengths,
            wins=wins,
            among_measured=comparison.source == "measured",
            with_others=bool(comparison.load_differences or comparison.differences[1:]),
        )
    elif comparison.acceptance_can_turn is False:  # stored studies may have only the first draft's acceptance
        outcome = "win even if no" if (comparison.change or 0) > 0 else "lose even if every"
        yield f"In simulation, it would {outcome} draft were accepted."
    elif (acceptance := comparison.turning_acceptance) is not None:
        yield f"In simulation, it breaks even when {percent(acceptance)} of its first draft tokens are accepted."
    if comparison.answers:
        finding = "found no change" if comparison.answers == "equivalent" else "was inconclusive"
        yield f"The check of its answers {finding}."


def _fraction(share: float) -> str:
    if share < 0.05:
        return "None" if share == 0 else "Almost none"
    if share > 0.95:
        return "All" if share == 1 else "Almost all"
    nearest = min(_FRACTIONS, key=lambda fraction: abs(fraction - share))
    return _FRACTIONS[nearest] if abs(nearest - share) <= 0.025 else percent(share)


def _more(change: float) -> str:
    size = size_of_change(change)
    return "about as many" if size == "0%" else f"{size} {'more' if change > 0 else 'fewer'}"


def plan_check_lines(study: Study) -> Iterator[Paragraph]:
    if (check := study.plan_check) is None:
        return
    if check.held is None:
        yield Paragraph("It is not known whether the plan held, since a server has no full result.", "bad")
        return
    outcome = f"The plan {'held' if check.held else 'did not hold'}{' in simulation' * (study.source == 'simulated')}"
    text = f"{outcome}: {study.details[check.arm].label} finished {_figures(check)}."
    faults = [
        f"{LATENCIES[name]} took {seconds(p95)} at p95, over its limit" for name, p95 in check.missed_limits.items()
    ]
    faults += ["the gain is more than ten points short"] * (check.gain_held is False)
    faults += ["the rate is below the plan's range"] * (check.rate_held is False)
    if faults:
        text += f" Here {joined(faults)}. To plan by this card's own speed, give these runs to `loadgen calibrate`."
    yield Paragraph(text, "good" if check.held else "bad")


def _figures(check: PlanCheck) -> str:
    rate = f"{number(check.tasks_per_hour)} tasks an hour, for a predicted {number(check.predicted_per_hour)}"
    if check.change is None or check.predicted_change is None:
        return rate
    return (
        f"{rate}, and gained {signed_percent(check.change)}, for a predicted {signed_percent(check.predicted_change)}"
    )
